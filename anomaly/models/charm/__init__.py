"""The 2,895 WND-CHARM image descriptors, as specified in docs/descriptors.md."""
