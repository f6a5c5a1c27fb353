"""A profile in, text out. Nothing here imports torch."""
