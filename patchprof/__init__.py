"""What a PyTorch model costs, module by module. Importing this patches nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.comparing import compare, table
    from .api.profiling import UncountedError, profile, scope
    from .api.result import Profile, load, merge
    from .capture import (
        disable_functional_hooks,
        disable_tensor_hooks,
        enable_functional_hooks,
        enable_tensor_hooks,
    )
    from .deepspeed.model_profile import get_model_profile
    from .deepspeed.profiler import (
        FlopsProfiler,
        get_module_duration,
        get_module_flops,
        get_module_macs,
    )
    from .deepspeed.units import (
        bytes_to_string,
        duration_to_string,
        flops_to_string,
        macs_to_string,
        number_to_string,
        params_to_string,
    )
    from .hardware.devices import Peaks
    from .metering.meter import Meter
    from .planning.planner import plan
    from .rules.custom import Cost, rule
    from .sizing.size import size
    from .summarizing.summary import summary
    from .timing.benchmark import benchmark
    from .timing.latency import measure_latency

__version__ = "0.3.0"
__all__ = [
    "Cost",
    "FlopsProfiler",
    "Meter",
    "Peaks",
    "Profile",
    "UncountedError",
    "benchmark",
    "bytes_to_string",
    "compare",
    "disable_functional_hooks",
    "disable_tensor_hooks",
    "duration_to_string",
    "enable_functional_hooks",
    "enable_tensor_hooks",
    "flops_to_string",
    "get_model_profile",
    "get_module_duration",
    "get_module_flops",
    "get_module_macs",
    "load",
    "macs_to_string",
    "measure_latency",
    "merge",
    "number_to_string",
    "params_to_string",
    "plan",
    "profile",
    "rule",
    "scope",
    "size",
    "summary",
    "table",
]

# Names are imported on first use, so that reading a saved profile does not wait for torch.
_HOMES = {
    "api.profiling": ("profile", "scope", "UncountedError"),
    "capture": (
        "enable_functional_hooks",
        "disable_functional_hooks",
        "enable_tensor_hooks",
        "disable_tensor_hooks",
    ),
    "deepspeed.profiler": (
        "FlopsProfiler",
        "get_module_flops",
        "get_module_macs",
        "get_module_duration",
    ),
    "deepspeed.model_profile": ("get_model_profile",),
    "deepspeed.units": (
        "number_to_string",
        "flops_to_string",
        "macs_to_string",
        "params_to_string",
        "bytes_to_string",
        "duration_to_string",
    ),
    "api.result": ("Profile", "load", "merge"),
    "api.comparing": ("compare", "table"),
    "hardware.devices": ("Peaks",),
    "sizing.size": ("size",),
    "timing.latency": ("measure_latency",),
    "summarizing.summary": ("summary",),
    "timing.benchmark": ("benchmark",),
    "metering.meter": ("Meter",),
    "planning.planner": ("plan",),
    "rules.custom": ("rule", "Cost"),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f".{_HOME_OF[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
