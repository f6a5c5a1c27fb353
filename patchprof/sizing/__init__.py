"""What a model costs, from its name or its code, without its weights."""
