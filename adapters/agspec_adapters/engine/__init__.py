"""This private package is an engine's side of the sidecar's API. It imports no vLLM."""
