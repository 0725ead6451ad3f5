"""Cross-matching of candidates with catalogues."""
