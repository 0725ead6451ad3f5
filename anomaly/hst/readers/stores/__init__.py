"""Array stores: many stamps in one NumPy, HDF5, Zarr, Parquet or FITS array."""
