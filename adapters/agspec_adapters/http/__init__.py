"""Finds sessions and tool results in model requests, with no adapter and no vLLM in it. Private."""
