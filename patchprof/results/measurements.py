"""The data of a profile, and the questions that it answers."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from . import names, released
from .figures import flops_of
from .layout import Layout, Stage
from .peak import Moment, Peak
from .records import (
    BENCHMARK,
    BLOCK,
    BUFFER,
    COLLECTIVE,
    CONVENTIONS,
    FORWARD,
    FROZEN,
    OUT_OF_MEMORY_NOTE,
    PHASES,
    RAISED_NOTE,
    SIZING,
    SUMMARY,
    TRAINABLE,
    Call,
    Memory,
    Note,
    Operator,
    OptimizerUse,
    Padding,
    Rank,
    Row,
    Span,
    Timing,
    Weight,
    Work,
)
from .rows import MAKERS, Line, is_timed
from .setup import Generation, ModelFacts, ModelInput, Setup, Sparsity
from .ties import distinct_weights
from .totals import without_masked

# Rows have the model's own names, but one that passes through a wrapper is understood too.
_WRAPPER_LABELS = re.compile(r"^(_orig_mod\.)?module\.|(?<![^.])_(orig_mod|\w+_wrapped_module)\.")
_Profile = TypeVar("_Profile", bound="Measurements")


@dataclass(repr=False)
class Measurements:
    """Names and numbers only: no tensor or module is kept.

    Wherever a method takes `module`, it is a dotted name and includes the module's children.
    ``""`` is the model, and None is everything that ran in the block. `within` is a
    scope's name, and chooses all that ran while it was open, in whatever module.
    """

    modules: tuple[Row, ...]  # the trees, parents before children
    operators: dict[str, Operator]
    torch_version: str
    device: str
    timed: bool  # False on meta and fake tensors
    peak_bytes: int | None  # None unless memory was tracked
    calls: tuple[Call, ...]
    spans: tuple[Span, ...]
    coded_notes: tuple[Note, ...]
    rank: int | None
    ranks: tuple[Rank, ...] = field(default_factory=tuple)  # only in a merged profile
    devices: dict[str, str] = field(default_factory=dict)  # the names of those that did the work
    peak_bytes_by_device: dict[str, int] = field(default_factory=dict)
    allocator_peak_bytes: int | None = None  # the main device's, if its allocator can tell
    batch_macs: tuple[int, ...] = ()  # from a summary of several batches
    timing: Timing | None = None  # from a benchmark
    has_details: bool = True  # False if it was saved before masks and activations were recorded
    kind: str = BLOCK  # what made it: one of `records.KINDS`
    asked: Setup | None = None
    layout: Layout | None = None
    input: ModelInput = field(default_factory=ModelInput)
    model_facts: ModelFacts = field(default_factory=ModelFacts)
    generation: Generation = field(default_factory=Generation)
    sparsity: Sparsity | None = None  # from a summary of a pruned model
    own_extras: dict[str, int] = field(default_factory=dict)  # what a program added to the views
    own_setup: dict[str, str] = field(default_factory=dict)
    stages: tuple[Stage, ...] = ()  # those of a sized pipeline, first to last
    at_peak: Peak | None = None  # None unless memory was tracked
    memory_timeline: tuple[Moment, ...] = ()  # the main device's, thinned
    optimizers: tuple[OptimizerUse, ...] = ()
    padding: Padding | None = None  # if memory was tracked, and a mask marked any

    @property
    def notes(self) -> tuple[str, ...]:
        """Assumptions and limits that a reader must know: the texts of ``coded_notes``."""
        return tuple(note.text for note in self.coded_notes)

    @notes.setter
    def notes(self, texts: Iterable[str]) -> None:
        self.coded_notes = released.with_codes(texts, self.coded_notes)

    @property
    def extras(self) -> dict[str, int]:
        """The numbers in ``layout``, ``asked``, ``input``, ``model_facts`` and ``generation``."""
        records = self.asked, self.input, self.model_facts, self.generation
        entries = released.extras_of(self.layout, *records) | self.own_extras
        return released.View(entries, partial(setattr, self, "extras"))

    @extras.setter
    def extras(self, entries: Mapping[str, int]) -> None:
        set_views(self, entries, self.setup)

    @property
    def setup(self) -> dict[str, str]:
        """The choices in ``asked`` and ``layout``, as text."""
        entries = released.setup_of(self.asked, self.layout) | self.own_setup
        return released.View(entries, partial(setattr, self, "setup"))

    @setup.setter
    def setup(self, entries: Mapping[str, str]) -> None:
        set_views(self, self.extras, entries)

    def macs(
        self,
        module: str | None = None,
        *,
        phase: str | None = None,
        op: str | None = None,
        within: str | None = None,
        skip_masked: bool = False,
    ) -> int:
        """Multiply-accumulates. `skip_masked` leaves out the pairs that attention's masks hide."""
        return sum(work.macs for work in self._work(module, phase, op, within, skip_masked))

    def flops(
        self,
        module: str | None = None,
        *,
        phase: str | None = None,
        op: str | None = None,
        within: str | None = None,
        skip_masked: bool = False,
        convention: str = "all",
    ) -> int:
        """Floating-point operations, by the convention "all", "matmul", "deepspeed" or "fvcore"."""
        self._check_convention(convention)
        chosen = self._work(module, phase, op, within, skip_masked)
        return sum(flops_of(work, self.operators[work.op], convention) for work in chosen)

    def activation_elements(self, module: str | None = None) -> int:
        """The output elements of forward matmuls and convolutions: fvcore's "activations"."""
        self._check_details("activations")
        return sum(work.activations for work in self._work(module, FORWARD, None))

    def bytes_moved(
        self, module: str | None = None, *, phase: str | None = None, op: str | None = None
    ) -> int:
        """An estimate of memory traffic: each operator reads its inputs and writes its outputs."""
        chosen = self._work(module, phase, op)
        return sum(work.bytes for work in chosen if self.operators[work.op].kind != COLLECTIVE)

    def params(
        self, module: str | None = None, *, trainable: bool | None = None, local: bool = False
    ) -> int:
        """Parameter elements, a tied one once. `local` counts only this rank's shards."""
        roles = {None: (TRAINABLE, FROZEN), True: (TRAINABLE,), False: (FROZEN,)}[trainable]
        weights = [weight for weight in self._weights(module) if weight.role in roles]
        return sum(weight.local if local else weight.whole for weight in weights)

    def seconds(
        self,
        module: str | None = None,
        *,
        phase: str | None = None,
        op: str | None = None,
        within: str | None = None,
    ) -> float | None:
        """Time, less the profiler's own. `op` needs a benchmark.

        It is None where time means nothing, or is not known, as inside compiled code.
        """
        phases = self._phases(phase)
        if op is not None:
            if self.timed and self.timing is None:
                raise ValueError("only patchprof.benchmark(step, model) times each operator")
            times = [work.seconds for work in self._work(module, phase, op, within)]
            return None if times and set(times) == {None} else sum(filter(None, times), 0.0)
        self._check_scope(within)
        roots = list(self.walk(depth=0)) if module is None else [self[module]]
        if not self.timed or (module is not None and not is_timed(self, roots[0])):
            return None
        by_phase = (
            r.seconds if within is None else r.seconds_within.get(within, {}) for r in roots
        )
        return sum(seconds.get(name, 0.0) for seconds in by_phase for name in phases)

    def memory(self, module: str | None = None) -> Memory:
        """Bytes by use, each at its largest; ``at_peak`` has those that are alive together.

        Beyond weights and buffers, it needs ``profile(memory=True)``.
        """
        weights, rows = self._weights(module), list(self.walk(module))
        held = [sum(w.bytes for w in weights if w.role == r) for r in (TRAINABLE, FROZEN, BUFFER)]
        if self.peak_bytes is None:
            return Memory(held[0], held[1], held[2], None, None, None, None, None)
        return Memory(
            held[0],
            held[1],
            held[2],
            gradients=sum(weight.gradient_bytes for weight in weights),
            optimizer_state=sum(weight.state_bytes for weight in weights),
            activations=sum(row.activation_bytes for row in rows),
            saved=sum(row.saved_bytes for row in rows),
            peak=self.peak_bytes if module is None else None,
        )

    @property
    def uncounted(self) -> dict[str, int]:
        """Calls that could not be counted, by operator. ``operators[name].reason`` says why."""
        calls: Counter[str] = Counter()
        for work in self._work(None, None, None):
            calls[work.op] += work.uncounted
        return {op: number for op, number in calls.most_common() if number}

    @cached_property
    def scopes(self) -> tuple[str, ...]:
        """The names that `within` takes."""
        return tuple(dict.fromkeys(name for row in self.modules for name in row.seconds_within))

    @property
    def collectives(self) -> dict[str, dict[str, int]]:
        """Communication between ranks, by kind: its ``calls`` and ``bytes``."""
        found: dict[str, dict[str, int]] = {}
        for work in self._work(None, None, None):
            if self.operators[work.op].kind == COLLECTIVE:
                entry = found.setdefault(work.op, {"calls": 0, "bytes": 0})
                entry["calls"] += work.calls
                entry["bytes"] += work.bytes
        return found

    @property
    def imbalance(self) -> dict[str, float]:
        """In a merged profile: how far the busiest rank is above the mean, as a fraction."""
        found = {}
        for figure in ("flops", "macs", "seconds", "peak_bytes"):
            values = [getattr(rank, figure) for rank in self.ranks]
            if values and None not in values:
                found[figure] = max(values) * len(values) / sum(values) - 1 if any(values) else 0.0
        return found

    def __getitem__(self, module: str) -> Row:
        return self.modules[self._position(module)]

    def __contains__(self, module: object) -> bool:
        return module in self._positions

    def __iter__(self) -> Iterator[Row]:
        return iter(self.modules)

    def walk(self, module: str | None = None, *, depth: int | None = None) -> Iterator[Row]:
        """A module's row, then those of its descendants down to `depth` levels below it."""
        rows, top = self.modules, 0
        if module is not None:
            start = self._position(module)
            end, top = start + 1, rows[start].depth
            while end < len(rows) and rows[end].depth > top:
                end += 1
            rows = rows[start:end]
        return (row for row in rows if depth is None or row.depth - top <= depth)

    def rows(
        self, by: str = "module", *, phase: str | None = None, convention: str = "all"
    ) -> list[Line]:
        """Plain dictionaries by "module", "type", "operator", "parameter" or "call"."""
        self._phases(phase)
        self._check_convention(convention)
        return MAKERS[names.check("grouping", by, MAKERS)](self, phase, convention)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {row.name: index for index, row in enumerate(self.modules)}

    def _position(self, module: str) -> int:
        if not isinstance(module, str):
            kind = type(module).__name__
            raise TypeError(f"a module is given by its dotted name, not as a {kind}")
        if module not in self._positions:
            unwrapped = _WRAPPER_LABELS.sub("", f"{module}.").removesuffix(".")
            module = unwrapped if unwrapped in self._positions else module
        return self._positions[names.check("module", module, self._positions)]

    @staticmethod
    def _phases(phase: str | None) -> tuple[str, ...]:
        return PHASES if phase is None else (names.check("phase", phase, PHASES),)

    def _check_convention(self, convention: str) -> None:
        if names.check("convention", convention, CONVENTIONS) == "fvcore":
            self._check_details("fvcore's terms")

    def _check_details(self, what: str) -> None:
        if not self.has_details:
            raise ValueError(f"patchprof 0.1 saved this profile without {what}; profile it again")

    def _check_scope(self, name: str | None) -> None:
        if name is not None:
            names.check("scope", name, self.scopes)

    def _work(
        self,
        module: str | None,
        phase: str | None,
        op: str | None,
        within: str | None = None,
        skip_masked: bool = False,
    ) -> list[Work]:
        phases = self._phases(phase)
        self._check_scope(within)
        if op is not None and op not in self.operators:
            raise names.unknown("operator", op, self.operators, "this profile never called it")
        chosen = [
            work
            for row in self.walk(module)
            for work in row.work
            if work.phase in phases and op in (None, work.op) and within in (None, *work.within)
        ]
        return self._unmasked(chosen) if skip_masked else chosen

    def _unmasked(self, chosen: list[Work]) -> list[Work]:
        self._check_details("attention's masks")
        if unread := sum(work.unread_masks for work in chosen):
            message = (
                f"the masks of {unread} attention calls could not be read, so they count whole"
            )
            warnings.warn(f"patchprof: {message}", RuntimeWarning, stacklevel=4)
        return list(map(without_masked, chosen))

    def _weights(self, module: str | None) -> list[Weight]:
        return distinct_weights(self.walk(module))


def explained_peak(profile: Measurements) -> Peak | None:
    """``at_peak``, unless a program has given the profile another peak since."""
    peak = profile.at_peak
    return peak if peak and sum(peak.by_use.values()) == profile.peak_bytes else None


def timeline_of(profile: Measurements) -> tuple[Moment, ...]:
    """Likewise for ``memory_timeline``."""
    highest = max((moment.bytes for moment in profile.memory_timeline), default=None)
    return profile.memory_timeline if highest == profile.peak_bytes else ()


def has_raised(profile: Measurements) -> bool:
    """Whether an error ended its block, so that its figures are those of a part of the work."""
    return any(note.code in (RAISED_NOTE, OUT_OF_MEMORY_NOTE) for note in profile.coded_notes)


def fields_of(profile: Measurements) -> dict[str, Any]:
    return {one.name: getattr(profile, one.name) for one in fields(Measurements)}


def with_notes(profile: _Profile, *notes: Note) -> _Profile:
    return replace(profile, coded_notes=(*profile.coded_notes, *notes))


def set_views(profile: Measurements, extras: Mapping[str, int], setup: Mapping[str, str]) -> None:
    """Change the typed records so that ``extras`` and ``setup`` are these."""
    before = profile.asked, profile.layout, profile.input
    vars(profile).update(released.typed_fields(extras, setup, *before))
    if profile.layout:
        profile.modules = released.with_axes(profile.modules, profile.layout)


def guess_kind(profile: Measurements) -> str:
    """For one from a release that did not record it."""
    is_sized = profile.asked or profile.generation.context or profile.model_facts.active_params
    signs = {SIZING: is_sized, SUMMARY: profile.batch_macs, BENCHMARK: profile.timing}
    return next((kind for kind, sign in signs.items() if sign), BLOCK)
