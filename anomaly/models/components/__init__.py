"""Filters, whitening, peak finding and losses that several models share."""
