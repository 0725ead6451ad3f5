"""Detectors turn a feature table into one score per sample."""
