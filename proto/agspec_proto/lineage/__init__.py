"""Decides which session a request may join: by a random name, or by containing all that the session was given."""
