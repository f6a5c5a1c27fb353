"""The command line. Only ``model`` and ``run`` import torch."""
