"""The search that joins data, model and detector, and access to finished runs."""
