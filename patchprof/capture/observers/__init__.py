"""The options of a profile, each of which owns its state."""
