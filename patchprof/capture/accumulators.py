"""The running sums of one operator's calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..compat import Args, Kwargs, Overload, Result
from ..results.records import FORWARD, UNKNOWN, Operator, Work
from ..rules.alignment import CHECKS
from ..rules.registry import Rule
from ..rules.syncs import ALWAYS
from ..rules.tensors import first
from ..rules.traffic import reads_and_writes
from ..rules.variants import Variant

Count = int | torch.SymInt | Tensor
Stage = tuple[str, tuple[str, ...]]  # a phase, and the names of the scopes that are open
# A finished call, by its name. Only one that reached the dispatcher has an operator.
Call = tuple[str, Args, Kwargs, Result, Overload | None]
UNSCOPED_FORWARD: Stage = FORWARD, ()
_MOST_DEFERRED = 4096  # counts left on a device; reading them makes the host wait


class Kind(NamedTuple):
    """What the calls in one `OperatorTotals` have in common."""

    name: str
    rule: Rule
    variant: Variant = Variant("")
    device: str = ""
    dtype: torch.dtype | None = None  # of the first result
    device_index: int | None = None  # of the first result
    bytes_a_flop: int = 0  # the result's element size, if the rule is one FLOP an element
    is_free: bool = True  # it has no FLOPs and moves no bytes, so only calls are counted


class OperatorTotals:
    """The calls of one kind in one place.

    A model makes thousands of these. To keep them small and quick, the fields that every call
    updates are slots, and the rare ones are class defaults.
    """

    __slots__ = (
        *Kind._fields,
        *("calls", "macs", "flops", "bytes", "activations", "slow_calls", "__dict__"),
    )

    masked_macs = unread_masks = fvcore_flops = uncounted = 0
    unaligned_macs = vector_macs = nhwc_macs = tiled_macs = 0
    others: "dict[tuple[object, ...], OperatorTotals] | None" = (
        None  # the operator's calls of other kinds
    )
    error = ""  # the first that its rule raised
    deferred: tuple[tuple[str, Tensor], ...] = ()  # counts that are still on a device

    def __init__(self, kind: Kind) -> None:
        (
            self.name,
            self.rule,
            self.variant,
            self.device,
            self.dtype,
            self.device_index,
            self.bytes_a_flop,
            self.is_free,
        ) = kind
        self.calls = self.macs = self.flops = self.bytes = self.activations = 0
        self.slow_calls = 0  # those that a wrapper did not count by itself

    def add(self, result: Result, args: Args, kwargs: Kwargs, read: int) -> None:
        """Price a call. `read` is its arguments' bytes if it has one plain result, or else -1."""
        self.calls += 1
        rule = self.rule
        try:
            if (price := rule.price) is not None:
                # The usual arities are spelled out, since a call with `*args` is much slower.
                if kwargs and rule.wants(kwargs):
                    flops, macs = rule.apply(result, args, kwargs)
                elif (arity := rule.arity) == 2 and len(args) > 1:
                    flops, macs = price(result, args[0], args[1])
                elif arity == 0:
                    flops, macs = price(result)
                else:
                    flops, macs = price(result, *args[:arity])
                if type(flops) is int and type(macs) is int:
                    self.flops += flops
                    self.macs += macs
                    if macs and (check := CHECKS.get(self.name)):
                        try:
                            for field, times in check(result, args):
                                setattr(self, field, getattr(self, field) + round(times * macs))
                        except Exception:  # a vector, a sparse operand or one given by name
                            pass
                else:
                    self._add_any(flops=flops, macs=macs)
                    macs = isinstance(macs, Tensor) or bool(_as_int(macs))
                if rule.details is not None:
                    self._add_details(rule.details, result, args, kwargs, macs)
                elif macs:
                    self.activations += result.numel() if read >= 0 else _elements(result)
            traffic = rule.traffic
            if traffic is reads_and_writes and read >= 0:
                self.bytes += read + result.nbytes
            elif traffic is not None:
                if type(moved := traffic(result, args, read)) is int:
                    self.bytes += moved
                else:
                    self._add_any(bytes=moved)
        except Exception as error:
            self.uncounted += 1
            self.error = self.error or describe(error)

    def _add_details(
        self, rule: Rule, result: Result, args: Args, kwargs: Kwargs, has_macs: int
    ) -> None:
        try:
            if kwargs:
                masked, fvcore, activations = rule.apply(result, args, kwargs)
            else:
                masked, fvcore, activations = rule.price(result, *args[: rule.arity])  # type: ignore[misc]
        except Exception:  # the call's price still stands
            masked, fvcore, activations = None, 0, None
        if activations is None:
            activations = _elements(result) if has_macs else 0
        if masked is None:
            self.unread_masks += 1
            masked = 0
        if type(masked) is type(fvcore) is type(activations) is int:
            self.masked_macs += masked
            self.fvcore_flops += fvcore
            self.activations += activations
        else:
            self._add_any(masked_macs=masked, fvcore_flops=fvcore, activations=activations)

    def _add_any(self, **counts: Count) -> None:
        for field, count in counts.items():
            if isinstance(count, Tensor) and not count.is_cpu:
                self.deferred += ((field, count),)
            else:
                setattr(self, field, getattr(self, field) + _as_int(count))
        if len(self.deferred) > _MOST_DEFERRED:
            self.settle()

    @property
    def is_opaque(self) -> bool:
        """Whether its kernel is unknown to torch or to us, so that it may write to anything."""
        return self.rule.kind in (UNKNOWN, "custom") or "." in self.name or "::" in self.name

    @property
    def fvcore_terms(self) -> int:
        return self.flops if self.rule.fvcore_agrees else self.fvcore_flops

    def settle(self) -> None:
        deferred, self.deferred = self.deferred, ()
        for field, count in deferred:
            setattr(self, field, getattr(self, field) + int(count))

    def work(self, stage: Stage) -> Work:
        if self.deferred:
            self.settle()
        phase, within = stage
        return Work(
            phase=phase,
            op=self.name,
            calls=self.calls,
            macs=self.macs,
            flops=self.flops,
            bytes=self.bytes,
            uncounted=self.calls if self.rule.kind == UNKNOWN else self.uncounted,
            dtype=self.variant.dtype,
            precision=self.variant.precision,
            group_size=self.variant.group_size,
            axis=self.variant.axis,
            group_stride=self.variant.group_stride,
            within=within,
            masked_macs=self.masked_macs,
            unread_masks=self.unread_masks,
            fvcore_flops=self.fvcore_terms,
            activations=self.activations,
            unaligned_macs=self.unaligned_macs,
            vector_macs=self.vector_macs,
            nhwc_macs=self.nhwc_macs,
            tiled_macs=self.tiled_macs,
            syncs=self.calls if self.name in ALWAYS else 0,
        )


class CapturedWork(NamedTuple):
    """Work that each replay of a graph does."""

    module: Callable[[], Module | None] | None  # weak; a later profile finds the module's row by it
    work: Work
    operator: Operator
    device: str


class Capture(list[CapturedWork]):
    """One graph's work. It is a key by identity, since two graphs may do the same."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


def _elements(result: Result) -> int:
    if type(result) is Tensor and type(count := result.numel()) is int:
        return count
    try:
        return _as_int(first(result).numel())
    except StopIteration:  # the call wrote into an argument
        return 0


def _as_int(count: Any) -> int:
    """A symbolic count gives its hint, since forcing it would add a guard."""
    return int(count.node.hint if hasattr(count, "node") else count)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
