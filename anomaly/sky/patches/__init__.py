"""Gnomonic patches: their geometry, sampling, photometry and simulations."""
