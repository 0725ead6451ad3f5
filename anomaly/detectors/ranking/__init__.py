"""Scores for each kind of peculiarity, and rankers fitted to labels or examples."""
