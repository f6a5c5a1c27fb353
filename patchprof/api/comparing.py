"""`compare` and `table`, which set profiles or saved ones side by side."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..reports import header, models
from ..reports.comparison import Comparison
from ..reports.listing import Listing
from .result import Profile, as_profile

Source = Profile | str | os.PathLike[str]


def compare(old: Source, new: Source, *, convention: str = "all") -> Comparison:
    """What changed between two profiles, or two saved ones."""
    profiles = as_profile(old), as_profile(new)
    are_saved = not (isinstance(old, Profile) and isinstance(new, Profile))
    labels = distinct_names((old, new), profiles) if are_saved else None
    return Comparison(*profiles, convention, labels)


def table(
    profiles: Mapping[str, Source] | Iterable[Source],
    *,
    convention: str = "all",
    columns: Sequence[str] | None = None,
    extra: models.Extra | None = None,
) -> Listing:
    """One table of several models, to print or save.

    Args:
        profiles: profiles or the paths of saved ones. A dictionary's keys name the rows.
        convention: which operators the FLOPs count: "all", "matmul", "deepspeed" or "fvcore".
        columns: which columns to show, by their keys in the table's ``rows()``.
        extra: columns of your own, by title. Each is a dictionary by the rows' names, or a list
            in their order: ``{"accuracy": [76.1, 80.4]}``.
    """
    return models.listing(_named(profiles), convention, columns, extra or {})


def distinct_names(sources: Sequence[Source], profiles: Sequence[Profile]) -> list[str]:
    """A saved profile is known by its file, and any other by its model's class."""
    pairs = list(zip(sources, profiles, strict=True))
    short = [header.title(p) if source is p else Path(str(source)).stem for source, p in pairs]
    uses = Counter(short)
    whole = [
        name if uses[name] == 1 or source is p else str(source)
        for name, (source, p) in zip(short, pairs, strict=True)
    ]
    uses = Counter(whole)
    return [name if uses[name] == 1 else f"{name} ({n})" for n, name in enumerate(whole, 1)]


def _named(profiles: Mapping[str, Source] | Iterable[Source]) -> dict[str, Profile]:
    if isinstance(profiles, str | os.PathLike | Profile):
        raise TypeError("a table takes a list or a dictionary of profiles or paths, one a model")
    sources = list(profiles.values() if isinstance(profiles, Mapping) else profiles)
    if not sources:
        raise ValueError("a table needs at least one profile")
    loaded = list(map(as_profile, sources))
    labels = profiles if isinstance(profiles, Mapping) else distinct_names(sources, loaded)
    return dict(zip(map(str, labels), loaded, strict=True))
