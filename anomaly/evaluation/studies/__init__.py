"""Optional analyses of a run: completeness, populations and detector comparisons."""
