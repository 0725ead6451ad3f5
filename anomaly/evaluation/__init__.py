"""Evaluation of a run against labels, catalogues and masks."""
