"""The JSON form of a profile. ``docs/file-format.rst`` describes it."""

import inspect
import json
import os
import types
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from . import names, released
from .layout import SHARDINGS, Layout
from .measurements import Measurements, fields_of, guess_kind, set_views
from .peak import Moment, Peak
from .records import KINDS, PHASES, ROLES, WEIGHT_ROLES
from .setup import TASKS

FORMAT, VERSION = "patchprof", 3
MOST_BYTES = 2**29  # a million modules' worth
MOST_DEPTH = 10_000
_LARGEST = 10**40
Record = TypeVar("Record")


class ProfileFileError(ValueError):
    """A file is not a profile that this release can read."""


def encode(profile: Measurements) -> str:
    body = {name: _plain(value) for name, value in fields_of(profile).items()}
    return json.dumps({"format": FORMAT, "version": VERSION, **body}, allow_nan=False) + "\n"


def encode_record(record: Any, format: str) -> str:
    """A small file of one dataclass. `format` tells it from other files."""
    body = {name: _plain(value) for name, value in vars(record).items()}
    return json.dumps({"format": format, **body}, allow_nan=False, indent=1) + "\n"


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        members = [_plain(x) if isinstance(x, (tuple, dict)) else x for x in value]
        return (
            dict(zip(value._fields, members, strict=True)) if hasattr(value, "_fields") else members
        )
    return {key: _plain(x) for key, x in value.items()} if isinstance(value, Mapping) else value


def read(path: str | os.PathLike[str]) -> Measurements:
    return _read(path, _decode)


def read_record(path: str | os.PathLike[str], record: type, format: str) -> Any:
    def decode(document: object) -> object:
        if not isinstance(document, dict) or document.get("format") != format:
            raise ProfileFileError(f'it is JSON, but it lacks "format": "{format}"')
        try:
            for key in document:  # people edit these files, so a misspelt key must not pass
                names.check("key", key, ["format", *_field_readers(record)])
            return _reader(record)(document)
        except ValueError as error:  # from the record's own checks
            raise ProfileFileError(str(error)) from None

    return _read(path, decode)


def _read(path: str | os.PathLike[str], decode: Callable[[object], Record]) -> Record:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        data = b"" if size > MOST_BYTES else file.read(size or MOST_BYTES + 1)
    try:
        if max(size, len(data)) > MOST_BYTES:
            raise ProfileFileError(f"it is larger than the limit of {MOST_BYTES // 2**20} MiB")
        return decode(_parse(data))
    except _Mismatch as mismatch:
        where = ".".join(map(str, reversed(mismatch.path)))
        problem = f"it is damaged: {where!r:.80} {mismatch}"
    except ProfileFileError as error:
        problem = str(error)
    raise ProfileFileError(f"cannot load {os.fspath(path)}: {problem}")


def _parse(data: bytes) -> object:
    # An incomplete character at the end is then reported as what it is: a cut.
    text = data.decode(json.detect_encoding(data), "replace").strip()
    if not text:
        raise ProfileFileError("it is empty")
    if text[0] not in "{[":
        raise ProfileFileError("it is not JSON; only what was saved as .json can be loaded")
    try:
        return json.loads(text)
    except RecursionError:
        raise ProfileFileError("it is nested far more deeply than any profile") from None
    except json.JSONDecodeError as error:
        is_cut = text[-1] not in "}]" or error.pos >= len(text) or "Unterminated" in error.msg
        problem = "it is truncated" if is_cut and "Extra" not in error.msg else "it is damaged"
        raise ProfileFileError(f"{problem}: {error}") from None
    except ValueError:
        raise ProfileFileError("it is damaged: a number is far too long") from None


def _decode(document: object) -> Measurements:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ProfileFileError(f'it is JSON, but no profile: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if isinstance(version, int | float) and version > VERSION:
        raise ProfileFileError(
            f"it has the newer format version {version}, and this release reads up to {VERSION};"
            " upgrade patchprof"
        )
    if version not in range(1, VERSION + 1):
        raise ProfileFileError(f"its format version {version!r:.40} is not one that exists")
    profile = _reader(Measurements)(document) if version == VERSION else _migrated(document)
    _check(profile)
    return replace(profile, has_details=False) if version == 1 else profile


class _Untyped(NamedTuple):
    """What versions 1 and 2 have in place of the typed records."""

    notes: tuple[str, ...]
    extras: dict[str, int] = {}
    setup: dict[str, str] = {}


def _migrated(document: dict[str, object]) -> Measurements:
    old: _Untyped = _reader(_Untyped)(document)
    profile: Measurements = _reader(Measurements)(document | {"coded_notes": []})
    profile.coded_notes = released.with_codes(old.notes)
    set_views(profile, old.extras, old.setup)
    return replace(profile, kind=guess_kind(profile))


class _Mismatch(Exception):
    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str] = []


Reader = Callable[[object], Any]  # it gives the type that it was made for


def _expected(what: str, value: object) -> _Mismatch:
    shown = type(value).__name__ if isinstance(value, list | dict) else f"{value!r:.40}"
    return _Mismatch(f"should be {what}, not {shown}")


def _integer(value: object) -> int:
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if type(value) is not int or not -1 <= value < _LARGEST:  # -1 is a ragged size
        raise _expected("an exact count", value)
    return value


def _real(value: object) -> float:
    if not (type(value) is int or type(value) is float) or not 0 <= value < _LARGEST:
        raise _expected("a number from 0 up", value)
    return float(value)


def _exactly(kind: type, what: str) -> Reader:
    def check(value: object) -> object:
        if type(value) is not kind:
            raise _expected(what, value)
        return value

    return check


_object, _array = _exactly(dict, "an object"), _exactly(list, "a list")
_SIMPLE: dict[type, Reader] = {
    int: _integer,
    float: _real,
    str: _exactly(str, "text"),
    bool: _exactly(bool, "true or false"),
}


@cache
def _reader(hint: Any) -> Reader:
    """The records' annotations are the schema."""
    if hint in _SIMPLE:
        return _SIMPLE[hint]
    origin, members = get_origin(hint), get_args(hint)
    if origin is None:
        readers, optional = _field_readers(hint), _optional(hint)
        return lambda value: hint(**_read_fields(_object(value), readers, optional))
    member = _reader(members[1] if origin in (dict, Mapping) else members[0])
    if origin in (dict, Mapping):
        return lambda value: _read_fields(_object(value), dict.fromkeys(_object(value), member))
    if origin is tuple:
        return lambda value: tuple(map(member, _array(value)))
    assert members[1] is types.NoneType
    return lambda value: None if value is None else member(value)


def _field_readers(record: type) -> dict[str, Reader]:
    return {name: _reader(hint) for name, hint in get_type_hints(record).items()}


def _optional(record: type) -> set[str]:
    """The fields that have defaults. Records gain such fields, so an older file may lack them."""
    parameters = inspect.signature(record).parameters.values()
    return {parameter.name for parameter in parameters if parameter.default is not parameter.empty}


def _read_fields(
    value: Mapping[str, object], readers: dict[str, Reader], optional: Collection[str] = ()
) -> dict[str, Any]:
    found = {}
    for name, reader in readers.items():
        try:
            if name in value:
                found[name] = reader(value[name])
            elif name not in optional:
                raise _Mismatch("is missing")
        except _Mismatch as mismatch:
            mismatch.path.append(name)
            raise
    return found


def _check(profile: Measurements) -> None:
    """What the types cannot say: that the rows form trees, and that names refer to something."""
    rows, operators, seen, depth = profile.modules, profile.operators, set(), -1
    for row in rows:
        phases = {work.phase for work in row.work}.union(row.seconds, *row.seconds_within.values())
        counts = [n for work in row.work for n in (work.calls, work.macs, work.flops, work.bytes)]
        counts += [n for weight in row.weights for n in (weight.whole, weight.local, weight.bytes)]
        for is_sound, problem in (
            (row.depth <= MOST_DEPTH, f"is deeper than the limit of {MOST_DEPTH:,} levels"),
            (0 <= row.depth <= depth + 1, "has no parent at the depth above it"),
            (row.name not in seen, "appears twice"),
            (
                row.role in ROLES and all(w.role in WEIGHT_ROLES for w in row.weights),
                "has an unknown role",
            ),
            (phases.issubset(PHASES), "has an unknown phase"),
            (
                all(work.op in operators for work in row.work),
                "calls an operator that is not listed",
            ),
            (min(counts, default=0) >= 0, "has a negative count"),
        ):
            if not is_sound:
                raise ProfileFileError(f"it is damaged: the row {row.name!r:.80} {problem}")
        seen.add(row.name)
        depth = row.depth
    if profile.kind not in KINDS:
        raise ProfileFileError(f"it is damaged: {profile.kind!r:.80} is no kind of profile")
    layout = profile.layout or Layout()
    if min(layout.sizes.values()) < 1 or layout.shard not in (None, *SHARDINGS):
        raise ProfileFileError("it is damaged: its layout cannot exist")
    if profile.asked and profile.asked.task not in TASKS:
        raise ProfileFileError(f"it is damaged: {profile.asked.task!r:.80} is no task")
    if not rows:
        raise ProfileFileError("it is damaged: it has no rows")
    if any(call.op not in operators for call in profile.calls):
        raise ProfileFileError("it is damaged: a call is to an operator that is not listed")
    _check_memory(profile)
    if any(span.module not in seen for span in profile.spans):
        raise ProfileFileError("it is damaged: a span is of a module that is not listed")


def _check_memory(profile: Measurements) -> None:
    peaks = [profile.at_peak] if profile.at_peak else []
    moments: list[Peak | Moment] = [*peaks, *profile.memory_timeline]
    splits, phases = [one.by_use for one in moments], {one.phase for one in moments}
    phases.update(*(peak.by_phase for peak in peaks))
    if not phases.issubset(PHASES) or any(min(s.values(), default=0) < 0 for s in splits):
        raise ProfileFileError("it is damaged: its memory has an unknown phase or a negative size")
    if (padding := profile.padding) and not 0 < padding.padded <= padding.tokens:
        raise ProfileFileError("it is damaged: its padding is no share of its tokens")
