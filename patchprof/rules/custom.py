"""Users' own rules, for operators and for modules or functions that hide their kernels."""

import operator
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import torch

from ..results import names
from ..results.records import UNKNOWN
from .lookup import builtin_rule, operator_name, overloads
from .registry import RULES, Counts, Rule, make_rule

_F = TypeVar("_F", bound=Callable[..., Any])


class Cost(NamedTuple):
    """What a rule returns. Without `flops`, they are twice the `macs`."""

    flops: int | None = None
    macs: int = 0


class Method(NamedTuple):
    """A method that is priced as a whole, like an operator."""

    owner: Any  # a class, or a Python module
    attribute: str
    name: str


Target = str | Method
TRITON = "triton::"
_CLASSES_WITH_RULES = (torch.nn.Module, torch.autograd.Function, torch.optim.Optimizer)
_for_the_process: dict[Target, Rule] = {}


def rule(target: Any) -> Callable[[_F], _F]:
    """Give `target` a formula, the decorated function, in every profile that starts afterwards.

    `target` is an operator (``"mylib::fused_mlp"``, ``torch.ops.aten.mm``), a Triton kernel, a
    class of module or of ``autograd.Function`` (its ``forward``), a class of optimizer (its
    ``step``), or a pair such as ``(MyFunction, "backward")``. The function gets the call's result,
    or a kernel's grid, and then as many of the arguments as it names. It returns a `Cost` or a
    number of FLOPs. A later rule for the same target replaces an earlier one. For example::

        @patchprof.rule("mylib::fused_mlp")
        def cost(result, x):
            return patchprof.Cost(macs=result.numel() * x.shape[-1])
    """
    resolved = _resolve(target)

    def decorate(formula: _F) -> _F:
        _for_the_process[resolved] = _from_formula(resolved, formula)
        return formula

    return decorate


def custom_rules(formulas: Mapping[Any, Callable[..., Any]] | None) -> dict[Target, Rule]:
    """The process's rules, and over them those of one profile."""
    if formulas is not None and not isinstance(formulas, Mapping):
        raise TypeError(f"rules must map operators to functions, not be {formulas!r}")
    own = {_resolve(target): formula for target, formula in (formulas or {}).items()}
    return _for_the_process | {target: _from_formula(target, f) for target, f in own.items()}


def advice_for(target: str) -> str:
    """A rule for the user to paste and complete. `target` is spelled as in code."""
    result = "grid" if TRITON in target else "result"
    return f"patchprof.rule({target})(lambda {result}, *args: patchprof.Cost(macs=...))"


def kernel_name(kernel: Any) -> str:
    """One name for a Triton kernel, and for the autotuner or heuristics around it."""
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    module = "" if kernel.__module__ == "__main__" else f"{kernel.__module__}."
    return f"{TRITON}{module}{kernel.__name__}"


def _resolve(target: Any) -> Target:
    if isinstance(target, type):
        target = (target, "step" if issubclass(target, torch.optim.Optimizer) else "forward")
    if type(target).__module__.startswith("triton."):
        return kernel_name(target)
    match target:
        case (type() as owner, str() as attribute):
            if not issubclass(owner, _CLASSES_WITH_RULES):
                kinds = "a Module, an autograd.Function nor an Optimizer"
                raise TypeError(f"{owner.__name__} is neither {kinds}")
            names.check("method", attribute, dir(owner))
            return Method(owner, attribute, f"{owner.__name__}.{attribute}")
        case str():
            return target if target.startswith(TRITON) else _known_operator(target)
    if str(type(target).__module__).startswith("torch.") and hasattr(target, "__name__"):
        namespace, _, name = str(target).partition(".")
        if name:
            return _known_operator(f"{namespace}::{name}")
    raise TypeError(
        "a rule is for an operator's name such as 'mylib::fused_mlp', an operator of torch.ops,"
        f" a Triton kernel, or a class of Module, autograd.Function or Optimizer; got {target!r}"
    )


def _known_operator(spelling: str) -> str:
    name = operator_name(spelling)
    # A library may define its operator after the rule, so only ATen's names can be checked.
    if "::" not in name and ("." in spelling and "::" not in spelling or not _in_aten(name)):
        raise names.unknown("operator", spelling, RULES, "others than ATen's are 'library::name'")
    return name


def _in_aten(name: str) -> bool:
    return name in RULES or (name.isidentifier() and bool(overloads(name)))


def _from_formula(target: Target, formula: Callable[..., Any]) -> Rule:
    if not callable(formula):
        raise TypeError(f"the rule for {target!r} must be a function, not {formula!r}")

    @wraps(formula)  # so that its signature says which arguments it wants
    def price(*args: Any, **kwargs: Any) -> Counts:
        return _counts(formula(*args, **kwargs))

    replaced = builtin_rule(target) if isinstance(target, str) else None
    if replaced is None or replaced.kind == UNKNOWN or replaced.price is None:
        return make_rule("custom", price)
    return make_rule(replaced.kind, price, replaced.traffic, replaced.deepspeed)


def _counts(value: Any) -> Counts:
    flops, macs = value if isinstance(value, Cost) else (value, 0)
    if isinstance(value, Cost) and flops is None:
        flops = 2 * _count(macs)
    return _count(flops), _count(macs)


def _count(value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 0:
        raise ValueError(f"it returned {value!r:.60}, not a Cost or a whole number of FLOPs")
    return operator.index(value)
