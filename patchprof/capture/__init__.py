"""Watching a run: the patches, the fallback, the module stack and their life cycle."""
