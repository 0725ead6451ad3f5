"""Lightning modules that map a batch of images to features, or tiles to peaks."""
