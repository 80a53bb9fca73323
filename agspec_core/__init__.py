"""Corpora, forms and drafting policies. Private: use the commands or the gRPC API."""
