"""The Lightning data modules for galaxy images."""
