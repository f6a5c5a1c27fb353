"""What a PyTorch model costs, module by module. Importing this patches nothing."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names are imported on first use, so that reading a saved profile does not wait for torch.
_HOMES = {
    "api": ("profile", "scope", "UncountedError"),
    "capture.patching": (
        "enable_functional_hooks",
        "disable_functional_hooks",
        "enable_tensor_hooks",
        "disable_tensor_hooks",
    ),
    "flops_profiler": (
        "FlopsProfiler",
        "get_module_flops",
        "get_module_macs",
        "get_module_duration",
    ),
    "model_profile": ("get_model_profile",),
    "reports.deepspeed_units": (
        "number_to_string",
        "flops_to_string",
        "macs_to_string",
        "params_to_string",
        "bytes_to_string",
        "duration_to_string",
    ),
    "reports.profile": ("Profile", "load", "merge"),
    "reports.comparison": ("compare",),
    "results.devices": ("Peaks",),
    "sizing.measure": ("size",),
    "latency": ("measure_latency",),
    "rules.custom": ("rule", "Cost"),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f".{_HOME_OF[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
