"""Selection of the science images among the input files, and grouping of their maps and bands."""
