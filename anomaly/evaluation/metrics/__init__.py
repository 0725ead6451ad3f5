"""Metrics of rankings and flags, with their baselines and confidence intervals."""
