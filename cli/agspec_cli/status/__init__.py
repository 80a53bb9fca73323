"""`agspec status`."""
