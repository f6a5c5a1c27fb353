"""DeepSpeed's import paths, so that only the name of the package changes."""
