"""Choosing how to train or serve a model on GPUs that are not at hand."""
