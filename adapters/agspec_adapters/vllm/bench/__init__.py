"""This package has what `agspec bench` needs from inside vLLM. Nothing that serves imports it."""
