"""Decoding, repair, resampling and stretching of galaxy stamps."""
