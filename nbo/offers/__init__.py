"""Eligibility and ranking, shared by the API and batch scoring. No I/O."""
