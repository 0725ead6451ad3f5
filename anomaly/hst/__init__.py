"""The galaxy track: mosaics, stamp files and array stores."""
