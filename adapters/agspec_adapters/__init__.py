"""AgSpec's client, scaffold adapters and vLLM plugin. docs/api.md lists what is public."""

from agspec_adapters.client import Session

__all__ = ["Session"]
