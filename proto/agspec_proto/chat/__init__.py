"""Reads the model APIs' messages and replies, for both the middleware and replay."""
