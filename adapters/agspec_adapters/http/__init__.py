"""This private package finds sessions and tool results in model requests. It needs no adapter and imports no vLLM."""
