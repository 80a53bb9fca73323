"""Before the engine runs: AgSpec's arguments, the checks on them, the width, and what the sidecar is told."""
