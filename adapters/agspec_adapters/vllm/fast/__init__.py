"""In the fast mode, the scheduler leaves room for drafts, and the worker asks for them and fills that room."""
