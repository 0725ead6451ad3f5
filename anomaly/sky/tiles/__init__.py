"""A multi-resolution pyramid of square tiles that cover the sphere."""
