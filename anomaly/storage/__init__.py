"""Output directories, run records, checkpoints and their migrations."""
