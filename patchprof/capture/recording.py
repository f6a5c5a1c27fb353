"""The data that a profile's sources fill in."""

import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from time import perf_counter
from typing import Any

from torch import Tensor, UntypedStorage

from .. import compat
from ..compat import Args, Function, Result
from ..compat.compilers import stands_in
from ..results.records import COLLECTIVE, Note, Operator
from ..rules.custom import Method, Target, advice_for
from ..rules.elementwise import per_output
from ..rules.free import BOOKKEEPING
from ..rules.lookup import NO_RULE, builtin_rule
from ..rules.registry import Rule
from ..rules.tensors import PLAIN, tensors_in
from ..rules.traffic import reads_and_writes
from ..rules.variants import Variant, variant_of
from . import scopes
from .accumulators import UNSCOPED_FORWARD, Capture, Kind, OperatorTotals, describe
from .blanks import Blank
from .callers import MethodFinder
from .clocks import Clock, Paces, Timeline, collect_garbage_early
from .events import Observer
from .modes import BottomMode
from .tree import Forest, Node, PhaseTotals

WEIGHTLESS = "meta"  # the device of meta and fake tensors


_EVENTS = [name for name, member in vars(Observer).items() if inspect.isfunction(member)]


def _listeners(observers: list[Observer], event: str) -> list[Function]:
    overriding = (o for o in observers if getattr(type(o), event) is not getattr(Observer, event))
    return [getattr(observer, event) for observer in overriding]


class _Stacks(threading.local):
    stack: Any = None


class Recording:
    """All that one profile has seen so far. It holds no tensor and no module."""

    def __init__(
        self,
        forest: Forest,
        targets: dict[Target, Rule],
        observers: list[Observer],
        every_thread: bool,
    ) -> None:
        self.observers = observers
        self.listeners = {event: _listeners(observers, event) for event in _EVENTS}
        self.needs_kernels = bool(self.listeners["kernel_ran"])  # even those in a patched function
        self.needs_calls = bool(self.listeners["call_priced"])
        self.every_thread = every_thread  # or else other threads count only in known modules
        self.forest = forest
        self.outside = self.forest.outside.totals_in(UNSCOPED_FORWARD)
        self.methods = MethodFinder(self.forest)
        self.clock = Clock()
        self.targets: dict[Target, Rule] = {}  # of the user's rules, and of libraries'
        self.rules: dict[str, Rule] = {}  # the same, by name
        self.method_names: dict[tuple[object, str], str] = {}  # by owner and attribute
        self.add_rules(targets)
        self.excuses: dict[str, tuple[str, str]] = {}  # by uncounted name: a reason, and advice
        self.notes: set[Note] = set()
        self.fault = ""  # the first that an observer met
        self.failed_in_backward: Node | None = None  # the owner of the graph node that last raised
        self.unwritten: dict[weakref.ref[UntypedStorage], Blank] = {}  # storages of empty tensors
        self.replays: Counter[tuple[Capture, PhaseTotals]] = Counter()  # by graph and caller
        self.began = next(scopes.moments)
        self.key = object()  # for this recording's labels in an autograd graph
        self.has_labels = self.saw_weightless = False
        # Gives the context of a backward pass, unless compiled code is made to run eagerly
        self.follow_compiled: Callable[..., AbstractContextManager[None]] | None = None
        self.is_compiled = False  # whether any graph ran compiled
        self.in_graphs: set[Node] = set()  # the modules that ran inside one
        self.optimizers: Counter[tuple[str, bool]] = Counter()  # steps, as for `OptimizerUse`
        self.reports = 0
        self.paces = Paces()
        self.is_live = False
        # `threads` keeps its stacks and states here. They refer to this class, so naming their
        # types would make an import cycle.
        self.local = _Stacks()
        self.home: Any = None  # the stack of the thread that started it
        self.attached: dict[Any, Any] = {}  # by stack: the threads that it is watching now
        self.make_fallback: Callable[..., BottomMode] | None = None
        self.find_libraries: Callable[[], object] = tuple
        self._kinds: dict[tuple[object, ...], Kind] = {}

    def add_rules(self, targets: dict[Target, Rule]) -> None:
        """A target or a name that has a rule keeps it."""
        for target, rule in targets.items():
            self.targets.setdefault(target, rule)
            self.rules.setdefault(target.name if isinstance(target, Method) else target, rule)
            if isinstance(target, Method):
                self.method_names.setdefault(target[:2], target.name)

    def follow_devices_in_use(self) -> None:
        for device in compat.accelerators_in_use():
            self.clock.follow(device)

    def weights(self) -> Iterator[Tensor]:
        """Those of the named models."""
        for root in self.forest.named:
            if (model := root.module()) is not None:
                yield from chain(model.parameters(), model.buffers())

    def release(self) -> None:
        """Drop whatever may lead to the user's tensors: formulas, hooks and observers' state."""
        if not self.is_live:
            self.forest.release()
            for table in (self.targets, self.rules, self._kinds):
                table.clear()
            for observer in self.observers:
                observer.released()

    def totals_for(
        self, place: PhaseTotals, name: str, args: Args, result: Result, timeline: Timeline
    ) -> OperatorTotals:
        """The sums that a call belongs to. A change of type or device opens new ones."""
        known = place.operators.get(name)
        if known is None:
            started, new = perf_counter(), OperatorTotals(self._kind_of(name, args, result))
            self.paces.tick()
            collect_garbage_early()
            timeline.skip(started)
            return place.operators.setdefault(name, new)
        if (
            type(result) in PLAIN
            and result.dtype is known.dtype
            and result.get_device() == known.device_index
            and not known.variant.group_size
        ):
            return known
        kind = self._kind_of(name, args, result)
        if kind[2:6] == (known.variant, known.device, known.dtype, known.device_index):
            return known
        others = known.others = known.others or {}
        return others.get(kind[2:]) or others.setdefault(kind[2:], OperatorTotals(kind))

    def _kind_of(self, name: str, args: Args, result: Result) -> Kind:
        output = result if type(result) in PLAIN else next(tensors_in(result), None)
        if output is None or type(output) not in PLAIN or not args or type(args[0]) not in PLAIN:
            return self._new_kind(name, args, result, output)
        operand = args[1] if name == "addmm" and len(args) > 1 else args[0]  # not the addend
        key = name, output.dtype, output.device, operand.dtype
        if (kind := self._kinds.get(key)) is None:
            kind = self._new_kind(name, args, result, output)
            if kind.rule.kind != COLLECTIVE:
                self._kinds[key] = kind
        return kind

    def _new_kind(self, name: str, args: Args, result: Result, output: Tensor | None) -> Kind:
        rule = self.rules.get(name) or builtin_rule(name)
        located = next(tensors_in(args), None) if output is None else output
        if located is None:
            device = ""
            if rule is NO_RULE and name not in self.excuses:
                rule = BOOKKEEPING  # such as a library's query of its own version
        elif located.is_meta or (compat.is_weightless(located) and not stands_in(located)):
            device, self.saw_weightless = WEIGHTLESS, True
        else:
            device = str(located.device)
            self.clock.follow(located.device)
        variant, is_free = _variant(name, rule, result, args), rule.price is None is rule.traffic
        is_simple = (rule.price, rule.traffic, rule.details) == (per_output, reads_and_writes, None)
        if output is None:
            return Kind(name=name, rule=rule, variant=variant, device=device, is_free=is_free)
        return Kind(
            name=name,
            rule=rule,
            variant=variant,
            device=device,
            dtype=output.dtype,
            device_index=output.get_device(),
            bytes_a_flop=output.element_size() if is_simple and output.is_floating_point() else 0,
            is_free=is_free,
        )

    def begin_work(self) -> None:
        """Before a model or an optimizer runs, notice new precision settings and new imports."""
        self._kinds.clear()
        self.find_libraries()

    def list_hidden(self, place: PhaseTotals, name: str, reason: str, target: str) -> None:
        """List work that no operator showed. `target` spells the key of a rule for it."""
        self.excuses.setdefault(name, (reason, advice_for(target) if target else ""))
        hidden = OperatorTotals(Kind(name=name, rule=NO_RULE))
        place.operators.setdefault(name, hidden).calls += 1
        self.reports += 1

    def is_weightless(self) -> bool:
        """Whether the models, or failing them the rest, did most of their work on meta tensors."""
        work = {True: [0, 0, 0, 0], False: [0, 0, 0, 0]}
        for node in self.forest.nodes() if self.saw_weightless else ():
            for totals in (
                t for place in list(node.totals.values()) for t in place.every_operator()
            ):
                sums, offset = work[totals.device == WEIGHTLESS], 0 if node.in_model else 2
                sums[offset] += totals.macs
                sums[offset + 1] += totals.flops
        return work[True] > work[False]

    def describe(self, totals: OperatorTotals) -> Operator:
        name, rule = totals.name, totals.rule
        if rule is NO_RULE:
            reason, advice = self.excuses.get(name) or ("it has no rule", advice_for(f'"{name}"'))
        else:
            reason, advice = totals.error and f"its rule raised {totals.error}", ""
        return Operator(kind=rule.kind, deepspeed=rule.deepspeed, reason=reason, advice=advice)

    def note_fault(self, error: Exception) -> None:
        self.fault = (
            self.fault
            or f"shapes, memory or the search for hidden work may be incomplete: {describe(error)}"
        )

    def progress(self) -> object:
        """A value that changes whenever anything more has been recorded."""
        running = [(line.since, line.owner.every_operator()) for line in self.clock.timelines]
        calls = [(since, sum(one.calls for one in operators)) for since, operators in running]
        return self.reports, self.clock.checked_at, calls


def _variant(name: str, rule: Rule, result: Result, args: Args) -> Variant:
    try:
        return variant_of(name, rule, result, args)
    except Exception:  # the call's price reports a fault in its arguments
        return Variant("")
