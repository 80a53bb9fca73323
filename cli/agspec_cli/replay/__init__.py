"""The offline commands: `agspec replay`, `profile` and `corpus`."""
