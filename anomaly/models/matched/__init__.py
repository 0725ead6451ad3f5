"""A bank of matched filters on sky patches."""
