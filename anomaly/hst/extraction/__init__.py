"""Source detection in mosaics, with artefact flags and duplicate removal."""
