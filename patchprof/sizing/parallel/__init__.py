"""One rank of many: a world of ranks that do not exist, and a module for each axis."""
