"""Score code: a model as SQL, C, Java or SAS."""
