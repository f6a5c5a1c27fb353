"""Several models in one table, a row each."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from ..results import circumstances, names, units
from ..results.figures import FIGURES
from ..results.measurements import Measurements
from ..results.records import CONVENTIONS, INPUT_NOTE, SUMMARY
from ..results.rows import Line
from . import header
from .columns import COLUMNS, Column, column_of, users_column
from .listing import Listing
from .remarks import UNCOUNTED, notes, shortfall, uncounted_list

_COLUMNS = {
    "model": Column("model", str, is_text=True),
    **{key: COLUMNS[key] for key in ("params", "trainable", "macs", "flops")},
    **{key: column_of(FIGURES[key]) for key in ("activations", "peak_bytes")},
    "seconds": Column("latency", units.duration),
    "samples_per_second": Column("samples/s", "{:,.1f}".format),
    "tokens_per_second": Column("tokens/s", "{:,.0f}".format),
    "first_token_seconds": Column("first token", units.duration),
    "nonzero_params": Column("non-zero params", units.count, is_of_params=True),
    "nonzero_macs": Column("non-zero MACs", units.count),
    "weight_bytes": Column("weights", units.size),
    **{
        key: Column(title, str, is_text=True)
        for key, title in (("dtype", "data type"), ("input", "input"))
    },
    "processor": Column("processor", str, is_text=True),
    "threads": Column("threads", str),
}
_USUAL = [key for key in _COLUMNS if key != "trainable"]
_DESCRIPTIONS = ("input", "dtype", "processor", "threads")

Extra = Mapping[str, Mapping[str, object] | Sequence[object]]  # by title: a value for each model


def listing(
    named: Mapping[str, Measurements], convention: str, columns: Sequence[str] | None, extra: Extra
) -> Listing:
    names.check("convention", convention, CONVENTIONS)
    lines = [_line(name, profile, convention) for name, profile in named.items()]
    known = dict(_COLUMNS)
    for title, given in extra.items():
        values = _values_of(title, given, list(named))
        known[title] = users_column(title, values)
        lines = [line | {title: value} for line, value in zip(lines, values, strict=True)]
    columns = _USUAL if columns is None else columns
    chosen = [key.strip() for key in columns.split(",")] if isinstance(columns, str) else columns
    keys = ["model", *(names.check("column", key, known) for key in chosen), *extra]
    said = {name: _notes(p, "input" in keys) + _circumstances(p) for name, p in named.items()}
    filled = [key for key in keys if any(line.get(key) is not None for line in lines)]
    return Listing(
        f"The cost of {len(named)} model{'s' * (len(named) > 1)}",
        {key: known[key] for key in keys},
        lines,
        notes=[*_definitions(convention, filled), *_once_each(said)],
        warnings=_once_each({name: shortfall(p) for name, p in named.items()}),
        leading=("model", *extra),
        said_once=_DESCRIPTIONS,
        named_by="model",
    )


def _values_of(title: str, given: Any, models: list[str]) -> list[object]:
    if not isinstance(title, str) or title in (*_COLUMNS, UNCOUNTED):
        raise ValueError(f"an extra column needs a title of its own, not {title!r}")
    is_by_name = isinstance(given, Mapping) or (
        hasattr(given, "keys") and set(given.keys()) & set(models)
    )
    is_ordered = isinstance(given, Iterable) and not isinstance(given, str | Set)
    if is_by_name:
        by_model = {names.check("model", str(name), models): x for name, x in given.items()}
        values = [by_model.get(name) for name in models]
    elif not is_ordered or len(values := list(given)) != len(models):
        raise ValueError(
            f"the column {title!r} needs a value for each of the {len(models)} models, as a list or"
            " as a dictionary by their names"
        )
    return list(map(_as_python, values))


def _as_python(value: Any) -> object:
    """numpy's and torch's single numbers become Python's, and pandas marks a gap with NaN."""
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and math.isnan(value) else value


def weight_bytes(profile: Measurements) -> int:
    """With buffers, as a checkpoint holds them."""
    memory = profile.memory()
    return memory.trainable + memory.frozen + memory.buffers


def _line(name: str, profile: Measurements, convention: str) -> Line:
    line: Line = {
        "model": name,
        "params": profile.params(),
        "trainable": profile.params(trainable=True),
        "macs": profile.macs(),
        "flops": profile.flops(convention=convention),
        "activations": profile.activation_elements() if profile.has_details else None,
        "peak_bytes": profile.peak_bytes,
        "seconds": None if profile.kind == SUMMARY else profile.seconds(),
        **(profile.sparsity._asdict() if profile.sparsity else {}),
        "weight_bytes": weight_bytes(profile),
        "dtype": _type_of(profile),
        "input": circumstances.input_of(profile),
        UNCOUNTED: uncounted_list(profile) or None,
    }
    if (timing := profile.timing) and timing.median:
        line["seconds"] = timing.median
        line["samples_per_second"] = timing.samples and timing.samples / timing.median
        line["tokens_per_second"] = timing.tokens and timing.tokens / timing.median
        line["first_token_seconds"] = timing.first_token_seconds
    if line["seconds"] is not None:
        line |= _where_timed(profile)
    return line


def _type_of(profile: Measurements) -> str | None:
    weights, matmuls = circumstances.weight_types(profile), circumstances.matmul_type(profile)
    is_autocast = weights == "float32" and matmuls in ("float16", "bfloat16")
    return f"{weights}, run in {matmuls}" if is_autocast else weights


def _where_timed(profile: Measurements) -> Line:
    """The host's threads matter little to an accelerator's time."""
    if profile.device != "cpu" or profile.timing is None:
        return {"processor": profile.device}
    return {"processor": profile.timing.processor or "cpu", "threads": profile.timing.threads}


def _notes(profile: Measurements, shows_input: bool) -> list[str]:
    """The input is not named twice, but for a decode step, whose note says that it is one."""
    if not shows_input or profile.generation.context:
        return notes(profile)
    others = tuple(note for note in profile.coded_notes if note.code != INPUT_NOTE)
    return notes(replace(profile, coded_notes=others))


def _circumstances(profile: Measurements) -> list[str]:
    """What makes one row unlike another, besides its model."""
    ran, found = header.phases(profile), []
    if len(ran) > 1:
        found.append(f"The figures are for these phases together: {', '.join(ran)}.")
    if profile.timing:
        found.append(f"Latency is the median of {profile.timing.runs} runs on {profile.device}.")
    elif profile.timed and profile.kind != SUMMARY:
        found.append(
            f"Latency is an estimate from one profiled run on {profile.device};"
            " patchprof.benchmark measures it."
        )
    return found


def _definitions(convention: str, keys: list[str]) -> list[str]:
    meanings = {
        "flops": header.what_flops_count(convention),
        "activations": "Activations are the output elements of matmuls and convolutions.",
        "weight_bytes": "Weights include buffers.",
        "nonzero_macs": "Non-zero MACs leave out those whose weight is zero.",
    }
    return [meaning for key, meaning in meanings.items() if key in keys]


def _once_each(said: Mapping[str, list[str]]) -> list[str]:
    """Each sentence once, after the names of its models unless it holds for them all."""
    holders: dict[str, list[str]] = {}
    for name, sentences in said.items():
        for sentence in dict.fromkeys(sentences):
            holders.setdefault(sentence, []).append(name)
    return [
        sentence if len(models) == len(said) else f"{', '.join(models)}: {sentence.strip()}"
        for sentence, models in holders.items()
    ]
