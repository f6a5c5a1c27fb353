from ...flops_profiler import *  # noqa: F403
