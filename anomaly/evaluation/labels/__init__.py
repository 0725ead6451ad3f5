"""Label files: their history, their matching to samples, and rankers fitted to them."""
