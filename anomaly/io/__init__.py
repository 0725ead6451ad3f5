"""File input and output: the cache, atomic writes, manifests, downloads and tables."""
