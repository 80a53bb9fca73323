"""The `agspec` and `agspec-sidecar` commands. The Python names here are private."""
