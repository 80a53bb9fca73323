"""An engine's side of the API, with no vLLM in it. Private."""
