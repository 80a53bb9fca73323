"""Readers of recorded agent sessions."""
