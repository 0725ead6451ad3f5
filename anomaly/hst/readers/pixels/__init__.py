"""Pixel access: windows, invalid pixels, pixel types and cached uncompressed copies."""
