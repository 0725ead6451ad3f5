"""Device selection, the launcher of local ranks, and SLURM integration."""
