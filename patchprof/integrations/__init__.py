"""patchprof inside training stacks. Each file imports its own library, and no other does."""
