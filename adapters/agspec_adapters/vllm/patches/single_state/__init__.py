"""Verifies long drafts in GDN layers with a single recurrent state for each request.

vLLM saves a state for each drafted token, to return to. Here its own kernels save only the state after a step's first
token, which is always accepted. After sampling, a commit runs the other accepted tokens through the recurrence again.
"""
