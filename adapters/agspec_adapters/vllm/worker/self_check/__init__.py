"""Checks and times drafts on the user's own model and hardware, before the first request."""
