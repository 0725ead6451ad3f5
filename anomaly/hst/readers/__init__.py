"""Readers of FITS files, raster images and array stores."""
