"""`agspec serve`."""
