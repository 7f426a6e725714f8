"""The MLflow model registry. No other package imports MLflow."""
