"""Simulated galaxies and mosaics, with injected peculiar features."""
