"""This private package holds what the adapters for mini-swe-agent, SWE-agent, OpenHands and aider have in common."""
