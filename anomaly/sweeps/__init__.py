"""Hydra multiruns: the parameter grid, launcher settings, and the results table and plot."""
