"""Every name in DeepSpeed's ``flops_profiler``."""

from typing import Any

from torch import Tensor

from .deepspeed.extending import MODULE_HOOK_MAPPING, wrapFunc
from .deepspeed.model_profile import get_model_profile
from .deepspeed.profiler import (
    FlopsProfiler,
    get_module_duration,
    get_module_flops,
    get_module_macs,
)
from .deepspeed.units import (
    DEFAULT_PRECISION,
    bytes_to_string,
    duration_to_string,
    flops_to_string,
    macs_to_string,
    number_to_string,
    params_to_string,
)

__all__ = [
    "DEFAULT_PRECISION",
    "FlopsProfiler",
    "MODULE_HOOK_MAPPING",
    "Tensor",
    "bytes_to_string",
    "duration_to_string",
    "flops_to_string",
    "get_model_profile",
    "get_module_duration",
    "get_module_flops",
    "get_module_macs",
    "macs_to_string",
    "module_flop_count",
    "module_mac_count",
    "number_to_string",
    "old_functions",
    "params_to_string",
    "wrapFunc",
]

# DeepSpeed's working state, which some programs clear between runs. Here it stays empty.
module_flop_count: list[Any] = []
module_mac_count: list[Any] = []
old_functions: dict[Any, Any] = {}
