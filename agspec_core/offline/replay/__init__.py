"""Replays logged sessions through the drafters, with no model. A replay's figures are modelled, not timed."""
