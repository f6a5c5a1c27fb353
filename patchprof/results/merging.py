"""Many ranks' profiles as one. They are read one at a time, and none is kept."""

from collections.abc import Iterable, Iterator
from typing import Any

from .measurements import Measurements
from .records import MODULE, Operator, Rank, Row, Weight, Work
from .totals import combined, kind_of, parents_of


class NotRanksError(ValueError):
    """The profiles cannot be those of one job's ranks."""


def _keep_largest(largest: dict[str, Any], figures: dict[str, Any]) -> None:
    for key, figure in figures.items():
        largest[key] = max(figure, largest.get(key, 0))


class _MergedRow:
    def __init__(self, row: Row) -> None:
        self.first = row
        self.children: list[_MergedRow] = []
        self.calls = self.activation_bytes = self.saved_bytes = 0
        self.seconds: dict[str, float] = {}
        self.seconds_within: dict[str, dict[str, float]] = {}
        self.work: dict[tuple[Any, ...], Work] = {}
        self.weights: dict[str, Weight] = {}

    def add(self, row: Row) -> None:
        """Work adds up. Time and memory are the worst rank's, which is what a job waits for."""
        self.calls += row.calls
        self.activation_bytes = max(self.activation_bytes, row.activation_bytes)
        self.saved_bytes = max(self.saved_bytes, row.saved_bytes)
        _keep_largest(self.seconds, row.seconds)
        for scope, seconds in row.seconds_within.items():
            _keep_largest(self.seconds_within.setdefault(scope, {}), seconds)
        for work in row.work:
            kind = kind_of(work)
            self.work[kind] = combined(self.work[kind], work) if kind in self.work else work

    def row(self, depth: int, timed: bool) -> Row:
        return self.first._replace(
            depth=depth,
            calls=self.calls,
            seconds=self.seconds if timed else {},
            seconds_within={scope: s if timed else {} for scope, s in self.seconds_within.items()},
            work=tuple(self.work.values()),
            weights=tuple(self.weights.values()),
            activation_bytes=self.activation_bytes,
            saved_bytes=self.saved_bytes,
        )


class _Merge:
    def __init__(self) -> None:
        self.roots: list[_MergedRow] = []
        self.rows: dict[str, _MergedRow] = {}
        self.operators: dict[str, Operator] = {}
        self.ranks: dict[int, Rank] = {}
        self.weights = 0
        self.has_details = True
        self.devices: dict[str, str] = {}
        self.models: set[int] = set()  # the hashes of their modules and sizes
        self.all_have_ranks = True
        self.texts: dict[str, dict[str, None]] = {"torch_version": {}, "device": {}, "notes": {}}

    def add(self, profile: Measurements) -> None:
        self._check_same_job(profile)
        self._add_ranks(profile)
        self.has_details &= profile.has_details
        keys: dict[int, int] = {}  # each rank numbers its own weights
        for row, parent in zip(profile.modules, parents_of(profile.modules), strict=True):
            merged = self.rows.get(row.name)
            if merged is None:
                merged = self.rows[row.name] = _MergedRow(row)
                above = self.rows[profile.modules[parent].name] if parent >= 0 else None
                (above.children if above else self.roots).append(merged)
            merged.add(row)
            for weight in row.weights:
                if weight.name not in merged.weights:
                    merged.weights[weight.name] = weight._replace(
                        key=keys.get(weight.key, self.weights)
                    )
                    self.weights += 1
                keys[weight.key] = merged.weights[weight.name].key
        for name, operator in profile.operators.items():
            if operator.reason or name not in self.operators:
                self.operators[name] = operator
        self.texts["torch_version"][profile.torch_version] = None
        self.texts["device"][profile.device] = None
        self.texts["notes"].update(dict.fromkeys(profile.notes))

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
        totals = profile.macs(), profile.flops(), profile.params(local=True), profile.seconds()
        for rank in profile.ranks or [Rank(number, *totals, profile.peak_bytes)]:
            if self.ranks.setdefault(rank.rank, rank) is not rank:
                raise ValueError(f"rank {rank.rank} is given twice, so its work would count twice")

    def walk(self, timed: bool) -> Iterator[Row]:
        pending = [(root, 0) for root in reversed(self.roots)]
        while pending:
            merged, depth = pending.pop()
            yield merged.row(depth, timed)
            pending += ((child, depth + 1) for child in reversed(merged.children))


def merged_fields(profiles: Iterable[Measurements]) -> dict[str, Any]:
    merge = _Merge()
    for profile in profiles:
        merge.add(profile)
    if not merge.ranks:
        raise ValueError("there are no profiles to merge")
    ranks = tuple(sorted(merge.ranks.values()))
    timed = all(rank.seconds is not None for rank in ranks)
    peaks = [rank.peak_bytes for rank in ranks if rank.peak_bytes is not None]
    return {
        "modules": tuple(merge.walk(timed)),
        "operators": merge.operators,
        "torch_version": ", ".join(merge.texts["torch_version"]),
        "device": ", ".join(merge.texts["device"]),
        "timed": timed,
        "peak_bytes": max(peaks) if len(peaks) == len(ranks) else None,
        "calls": (),
        "spans": (),
        "notes": tuple(merge.texts["notes"]),
        "rank": None,
        "ranks": ranks,
        "devices": merge.devices,
        "has_details": merge.has_details,
    }
