"""Count once, and time apart: a counted run is slow and eager, so other runs give the times."""
