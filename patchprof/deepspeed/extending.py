"""The two ways to teach DeepSpeed's profiler a new formula, as rules of ours."""

import functools
from collections.abc import Callable

from torch.nn import Module

from ..compat import Function, Result
from ..rules.custom import Cost, rule

# By class of module: ``hook(module, inputs, output)``, which adds to ``module.__flops__`` and
# ``module.__macs__``. It starts empty, since recurrent layers need no hook here.
MODULE_HOOK_MAPPING: dict[type, Callable[..., object]] = {}


def wrapFunc(func: Function, funcFlopCompute: Callable[..., tuple[int, int]]) -> Function:
    """`func`, counted by a function that gets its arguments and returns its FLOPs and MACs."""
    holder: type[Module] = type(func.__name__, (Module,), {"forward": staticmethod(func)})
    rule(holder)(lambda result, *args, **kwargs: Cost(*funcFlopCompute(*args, **kwargs)))
    return functools.wraps(func)(lambda *args, **kwargs: holder.forward(*args, **kwargs))


class _Tally:
    """Stands for a module, and takes the counts that a hook adds to it."""

    __flops__ = __macs__ = 0

    def __init__(self, module: Module) -> None:
        self._tallied = module

    def __getattr__(self, name: str) -> object:
        return getattr(self._tallied, name)


def hook_rules() -> dict[type, Callable[..., Cost]]:
    return {kind: functools.partial(_by_hook, hook) for kind, hook in MODULE_HOOK_MAPPING.items()}


def _by_hook(hook: Callable[..., object], result: Result, module: Module, *inputs: object) -> Cost:
    hook(tally := _Tally(module), inputs, result)
    return Cost(tally.__flops__, tally.__macs__)
