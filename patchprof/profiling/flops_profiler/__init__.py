from .profiler import *  # noqa: F403
