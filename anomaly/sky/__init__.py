"""The sky track: HEALPix maps as gnomonic patches or as multi-resolution tiles."""
