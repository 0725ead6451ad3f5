"""Lightning callbacks, one in each module, and experiment tracking."""
