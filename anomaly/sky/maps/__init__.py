"""Reading, masking, smoothing and scaling of HEALPix maps."""
