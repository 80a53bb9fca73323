"""This package holds `Session`, and the queue that carries its events to the sidecar."""
