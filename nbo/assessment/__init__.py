"""Lift, ROC, Kolmogorov-Smirnov, PSI and fit statistics."""
