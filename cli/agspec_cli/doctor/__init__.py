"""`agspec doctor`."""
