"""Replays logged sessions through the drafters, with no model. Its figures are modelled, not timed."""
