"""Which of torch's builtins are patched, and where."""

import copyreg
import functools
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import BuiltinFunctionType, MethodDescriptorType, SimpleNamespace
from typing import Any

import torch

from ... import compat
from ...compat import Function, Site
from ...rules.lookup import operator_name
from ...rules.registry import RULES
from ..recording import Recording
from ..swap import Shared, Swap
from .wrappers import wrap

_LEFT_ALONE = (
    *("prod", "cumprod"),  # a wrapper would take them past their kernels in `workarounds`
    "gelu",  # the transformer's fast path depends on its identity
)


def _is_worth_patching(name: str) -> bool:
    """Common operators are patched, for speed. The fallback prices the rare ones and factories."""
    is_common = name in RULES and RULES[name].kind not in ("creation", "bookkeeping")
    is_common |= name == "item"  # optimizers read each weight's step with it
    return is_common and name[0] != "_" and name not in _LEFT_ALONE


def _sites(
    owner: object, members: Mapping[str, Function], wanted: Callable[[str], bool]
) -> list[Site]:
    """Only builtins are patched. torch's Python functions end in them, and keep their identity."""
    return [
        Site(owner, attribute, member, wrap(member, name))
        for attribute, member in list(members.items())
        if type(member) in (BuiltinFunctionType, MethodDescriptorType)
        and wanted(name := operator_name(member.__name__))
    ]


def function_sites(wanted: Callable[[str], bool] = _is_worth_patching) -> list[Site]:
    spaces = (torch, torch.nn.functional, compat.NN_FUNCTIONS, torch.linalg, torch.special)
    return [site for space in spaces for site in _sites(space, vars(space), wanted)]


def alias_sites(wanted: Callable[[str], bool] = _is_worth_patching) -> list[Site]:
    """Python functions such as ``torch.einsum`` reach their builtins through an alias module."""
    return _sites(compat.TORCH_FUNCTIONS_ALIAS, compat.torch_functions(), wanted)


def _usual_function_sites() -> list[Site]:
    """The alias's whole namespace is swapped at once. Name by name, it takes a third of a start."""
    stand_ins = {site.attribute: site.stand_in for site in alias_sites()}
    namespace = SimpleNamespace(**compat.torch_functions() | stand_ins)
    return function_sites() + compat.sites(compat.ALIAS_TARGET, lambda _: namespace)


def method_sites(wanted: Callable[[str], bool] = _is_worth_patching) -> list[Site]:
    return _sites(torch.Tensor, {**vars(compat.TENSOR_BASE), **vars(torch.Tensor)}, wanted)


@functools.cache
def swap_for(name: str) -> Swap:
    """The patches for an operator that has a user's rule and would otherwise have none."""
    if _is_worth_patching(name) or "::" in name:
        return Swap(list)
    finders = function_sites, alias_sites, method_sites
    return Swap(functools.cache(lambda: [site for find in finders for site in find(name.__eq__)]))


def stand_in_for(function: compat.Function) -> compat.Function:
    """What code that names a builtin would get in its place during a profile."""
    if type(function) not in (BuiltinFunctionType, MethodDescriptorType):
        return function
    is_torchs = (getattr(function, "__module__", None) or "").startswith("torch")
    name = operator_name(function.__name__)
    return wrap(function, name) if is_torchs and _is_worth_patching(name) else function


def _reduce(builtin: BuiltinFunctionType) -> Any:
    """pickle would look for a builtin in its home, and refuse the wrapper that it finds there."""
    if builtin.__self__ is compat.NN_FUNCTIONS:
        return pkgutil.resolve_name, (f"{builtin.__module__}:{builtin.__name__}",)
    return builtin.__reduce__()


def _keep_builtins_picklable(undo: ExitStack) -> None:
    if copyreg.dispatch_table.setdefault(BuiltinFunctionType, _reduce) is _reduce:
        undo.callback(copyreg.dispatch_table.pop, BuiltinFunctionType, None)


_PICKLING = Shared(_keep_builtins_picklable)
FUNCTIONS = Swap(functools.cache(_usual_function_sites))
METHODS = Swap(functools.cache(method_sites))


def install(recording: Recording, undo: ExitStack) -> None:
    repriced = [swap_for(target) for target in recording.targets if isinstance(target, str)]
    for swap in (FUNCTIONS, METHODS, *repriced):
        swap.install(undo)
    _PICKLING.install(undo)


def enable_functional_hooks() -> None:
    """Swap the builtins of ``torch`` and ``torch.nn.functional`` for wrappers that count calls.

    A profile does this itself. Calls nest, and the wrappers count only while a profile is live.
    """
    FUNCTIONS.enable()


def disable_functional_hooks() -> None:
    """Undo one `enable_functional_hooks`. The last one puts the original objects back."""
    FUNCTIONS.disable()


def enable_tensor_hooks() -> None:
    """As `enable_functional_hooks`, for the methods and operators of ``torch.Tensor``."""
    METHODS.enable()


def disable_tensor_hooks() -> None:
    """Undo one `enable_tensor_hooks`. The last one puts the original objects back."""
    METHODS.disable()
