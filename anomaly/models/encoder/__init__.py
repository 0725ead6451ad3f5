"""A self-supervised encoder of galaxy stamps."""
