"""Reads logs, replays and profiles them, and builds corpora. No code that serves requests imports this package."""
