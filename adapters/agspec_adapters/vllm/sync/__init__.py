"""In the synchronous mode, the scheduler asks for drafts, and then plans the step."""
