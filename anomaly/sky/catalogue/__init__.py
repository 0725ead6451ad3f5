"""The catalogue of objects that a tile model detects."""
