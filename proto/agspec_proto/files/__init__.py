"""Reads text and JSON as people save them, and writes stored formats safely."""
