"""What a profile holds, and what can be worked out from it. Nothing here imports torch."""
