"""Where events come from. Each source has ``install(recording, undo)``."""
