"""Chooses and checks AgSpec's arguments and width before the engine runs, and describes them to the sidecar."""
