"""Many ranks' profiles as one. They are read one at a time, and none is kept."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from operator import add, attrgetter
from typing import Any, TypeVar

from .figures import combined, kind_of
from .measurements import Measurements, with_notes
from .records import BLOCK, MODULE, Note, Operator, Padding, Rank, Row, Timing, Weight, Work
from .setup import Generation, ModelFacts, ModelInput
from .totals import parents_of

_Amount = TypeVar("_Amount", int, float)
# The fields that ranks of one job share, and what each is where they do not
_DESCRIPTIONS: dict[str, Any] = {
    "asked": None,
    "layout": None,
    "input": ModelInput(),
    "model_facts": ModelFacts(),
    "generation": Generation(),
    "own_extras": {},
    "own_setup": {},
    "stages": (),
}
_UNLIKE = Note(
    "unlike_ranks", "these profiles differ in their set-up or input, and what differs is left out"
)


class NotRanksError(ValueError):
    """The profiles cannot be those of one job's ranks."""


def _keep_largest(largest: dict[str, _Amount], figures: Mapping[str, _Amount]) -> None:
    for key, figure in figures.items():
        largest[key] = max(figure, largest.get(key, 0))


class _MergedRow:
    def __init__(self, row: Row) -> None:
        self.figures = row  # the first rank's, with the figures of all
        self.children: list[_MergedRow] = []
        self.seconds: dict[str, float] = {}
        self.seconds_within: dict[str, dict[str, float]] = {}
        self.in_graph, self.is_unused, self.syncs_in_library = False, True, False
        self.work: dict[Hashable, Work] = {}
        self.weights: dict[str, Weight] = {}

    def add(self, row: Row) -> None:
        """Times are the slowest rank's, which is what a job waits for."""
        _keep_largest(self.seconds, row.seconds)
        self.in_graph |= row.in_graph
        self.syncs_in_library |= row.syncs_in_library
        self.is_unused &= row.is_unused
        for scope, seconds in row.seconds_within.items():
            _keep_largest(self.seconds_within.setdefault(scope, {}), seconds)
        for work in row.work:
            kind = kind_of(work)
            self.work[kind] = combined(self.work[kind], work) if kind in self.work else work

    def row(self, depth: int, timed: bool) -> Row:
        return self.figures._replace(
            depth=depth,
            seconds=self.seconds if timed else {},
            seconds_within={scope: s if timed else {} for scope, s in self.seconds_within.items()},
            in_graph=self.in_graph,
            is_unused=self.is_unused,
            syncs_in_library=self.syncs_in_library,
            work=tuple(self.work.values()),
            weights=tuple(self.weights.values()),
        )


class _Merge:
    def __init__(self) -> None:
        self.roots: list[_MergedRow] = []
        self.rows: dict[str, _MergedRow] = {}
        self.operators: dict[str, Operator] = {}
        self.ranks: dict[int, Rank] = {}
        self.next_key = 0
        self.rest: Measurements | None = None  # every field but the rows, operators and ranks
        self.devices: dict[str, str] = {}
        self.models: set[int] = set()  # the hashes of their modules and sizes
        self.all_have_ranks = True

    def add(self, profile: Measurements) -> None:
        self._check_same_job(profile)
        self._add_ranks(profile)
        rest = replace(profile, modules=())
        self.rest = rest if self.rest is None else _together(self.rest, rest)
        keys: dict[int, int] = {}  # each rank numbers its own weights
        first_key = self.next_key
        for row, parent in zip(profile.modules, parents_of(profile.modules), strict=True):
            merged = self.rows.get(row.name)
            if merged is None:
                merged = self.rows[row.name] = _MergedRow(row)
                above = self.rows[profile.modules[parent].name] if parent >= 0 else None
                (above.children if above else self.roots).append(merged)
            else:
                merged.figures = combined(merged.figures, row)
            merged.add(row)
            for weight in row.weights:
                if weight.name not in merged.weights:
                    merged.weights[weight.name] = weight._replace(
                        key=keys.get(weight.key, first_key + weight.key)
                    )
                    self.next_key = max(self.next_key, first_key + weight.key + 1)
                keys[weight.key] = merged.weights[weight.name].key
        for name, operator in profile.operators.items():
            if operator.reason or name not in self.operators:
                self.operators[name] = operator

    def _check_same_job(self, profile: Measurements) -> None:
        """Ranks may hold different modules, as pipeline stages do, but then each has its number."""
        modules = (row for row in profile.modules if row.role == MODULE)
        held = ((row.name, row.type, *(w.whole for w in row.weights)) for row in modules)
        self.models.add(hash(frozenset(held)))
        self.all_have_ranks &= profile.rank is not None or bool(profile.ranks)
        if len(self.models) > 1 and not self.all_have_ranks:
            raise NotRanksError(
                "these profiles hold different models and are not numbered as ranks, so they are"
                " not added up; to see what changed, use patchprof diff or patchprof.compare"
            )

    def _add_ranks(self, profile: Measurements) -> None:
        number = len(self.ranks) if profile.rank is None else profile.rank
        label = "" if profile.ranks else f" of rank {number}"
        self.devices |= {place + label: name for place, name in profile.devices.items()}
        own = Rank(
            rank=number,
            macs=profile.macs(),
            flops=profile.flops(),
            local_params=profile.params(local=True),
            seconds=profile.seconds(),
            peak_bytes=profile.peak_bytes,
        )
        for rank in profile.ranks or [own]:
            if self.ranks.setdefault(rank.rank, rank) is not rank:
                raise ValueError(f"rank {rank.rank} is given twice, so its work would count twice")

    def walk(self, timed: bool) -> Iterator[Row]:
        pending = [(root, 0) for root in reversed(self.roots)]
        while pending:
            merged, depth = pending.pop()
            yield merged.row(depth, timed)
            pending += ((child, depth + 1) for child in reversed(merged.children))


def _together(one: Measurements, other: Measurements) -> Measurements:
    """The fields that describe a whole run. Single calls and spans are too many to keep."""
    peaks = dict(one.peak_bytes_by_device)
    _keep_largest(peaks, other.peak_bytes_by_device)
    has_batches = len(one.batch_macs) == len(other.batch_macs)
    fuller = max(one, other, key=lambda profile: profile.peak_bytes or 0)
    has_peaks = None not in (one.peak_bytes, other.peak_bytes)
    both = replace(
        one,
        torch_version=_listed(one.torch_version, other.torch_version),
        device=_listed(one.device, other.device),
        coded_notes=tuple(dict.fromkeys((*one.coded_notes, *other.coded_notes))),
        calls=(),
        spans=(),
        peak_bytes=_larger(one.peak_bytes, other.peak_bytes),
        peak_bytes_by_device=peaks
        if one.peak_bytes_by_device and other.peak_bytes_by_device
        else {},
        at_peak=fuller.at_peak if has_peaks else None,
        memory_timeline=fuller.memory_timeline if has_peaks else (),
        padding=_padding(one.padding, other.padding),
        allocator_peak_bytes=_larger(one.allocator_peak_bytes, other.allocator_peak_bytes),
        batch_macs=tuple(map(add, one.batch_macs, other.batch_macs)) if has_batches else (),
        timing=_slower(one.timing, other.timing),
        has_details=one.has_details and other.has_details,
        sparsity=None,
        kind=one.kind if one.kind == other.kind else BLOCK,
    )
    if all(getattr(one, name) == getattr(other, name) for name in _DESCRIPTIONS):
        return both
    unknown = {
        name: blank
        for name, blank in _DESCRIPTIONS.items()
        if getattr(one, name) != getattr(other, name)
    }
    return with_notes(replace(both, **unknown), *[_UNLIKE] * (_UNLIKE not in both.coded_notes))


def _listed(one: str, other: str) -> str:
    return ", ".join(dict.fromkeys([*one.split(", "), *other.split(", ")]))


def _larger(one: int | None, other: int | None) -> int | None:
    return None if one is None or other is None else max(one, other)


def _padding(one: Padding | None, other: Padding | None) -> Padding | None:
    """A job waits for its fullest batch, so the rank with the least padding sets the gain."""
    return one and other and min(one, other, key=lambda mask: mask.padded / mask.tokens)


def _slower(one: Timing | None, other: Timing | None) -> Timing | None:
    """Ranks may share a batch or each have their own, so the job's samples are not known."""
    if one is None or other is None:
        return None
    return max(one, other, key=attrgetter("median"))._replace(samples=None, tokens=None)


def merged(profiles: Iterable[Measurements]) -> Measurements:
    merge = _Merge()
    for profile in profiles:
        merge.add(profile)
    if merge.rest is None:
        raise ValueError("there are no profiles to merge")
    ranks = tuple(sorted(merge.ranks.values()))
    timed = all(rank.seconds is not None for rank in ranks)
    return replace(
        merge.rest,
        modules=tuple(merge.walk(timed)),
        operators=merge.operators,
        timed=timed,
        rank=None,
        ranks=ranks,
        devices=merge.devices,
    )
