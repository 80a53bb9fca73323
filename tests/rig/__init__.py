"""Stands in for a GPU, so that vLLM's own warm-up, capture and dispatch run. scripts/assemble_rig.py hooks it in.

It cannot show kernels, streams, memory or time.
"""
