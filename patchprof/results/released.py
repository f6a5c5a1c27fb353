"""``notes``, ``extras`` and ``setup``, as programs and files knew them before the typed records."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypedDict, TypeVar

from .layout import DP, TP, Layout
from .records import Note, Row, Work
from .setup import Generation, ModelFacts, ModelInput, Setup

EXTRAS = (
    *("gpus", "tp", "batch", "seq", "tokens", "lora", "layers", "active_params", "all_layers"),
    *("leading_layers", "layer_period", "heads", "kv_heads", "context", "kv_cache_bytes"),
    *("prefill_macs", "prefill_flops", "prefill_peak_bytes"),
)
SETUP = ("task", "precision", "quantize", "optimizer", "checkpointing", "shard")
_UNCODED = "other"
Described = Layout | Setup | ModelInput | ModelFacts | Generation
_Value = TypeVar("_Value")
_Record = TypeVar("_Record", Setup, ModelInput, ModelFacts, Generation)


class TypedFields(TypedDict):
    asked: Setup | None
    layout: Layout | None
    input: ModelInput
    model_facts: ModelFacts
    generation: Generation
    own_extras: dict[str, int]
    own_setup: dict[str, str]


def extras_of(layout: Layout | None, *records: Described | None) -> dict[str, int]:
    known = _fields(layout, *records) | {"gpus": layout and layout.gpus}
    return {key: value for key in EXTRAS if isinstance(value := known.get(key), int)}


def setup_of(asked: Setup | None, layout: Layout | None) -> dict[str, str]:
    known = _fields(asked, layout)
    return {key: value for key in SETUP if isinstance(value := known.get(key), str)}


def _fields(*records: Described | None) -> dict[str, object]:
    return {key: value for record in records if record for key, value in record._asdict().items()}


def typed_fields(
    extras: Mapping[str, int],
    setup: Mapping[str, str],
    asked: Setup | None,
    layout: Layout | None,
    input: ModelInput,
) -> TypedFields:
    """The other arguments are the present records, which keep what the views do not show."""
    given: dict[str, Any] = {key: extras[key] for key in EXTRAS if key in extras}
    given |= {key: setup[key] for key in SETUP if key in setup}

    def fill(record: type[_Record], present: _Record | None = None) -> _Record:
        kept: dict[str, Any] = {
            key: value for key, value in _fields(present).items() if key not in EXTRAS + SETUP
        }
        return record(**{key: given[key] for key in record._fields if key in given} | kept)

    replica = (layout or Layout())._replace(tp=max(extras.get("tp", 1), 1), dp=1)
    replicas = max(extras.get("gpus", 1) // replica.gpus, 1)
    layout = replica._replace(dp=replicas, shard=setup.get("shard"))
    return TypedFields(
        asked=fill(Setup, asked) if given.keys() & Setup._fields else None,
        layout=layout if "gpus" in extras else None,
        input=fill(ModelInput, input),
        model_facts=fill(ModelFacts),
        generation=fill(Generation),
        own_extras=own_entries(extras, EXTRAS),
        own_setup=own_entries(setup, SETUP),
    )


def own_entries(entries: Mapping[str, _Value], known: Collection[str]) -> dict[str, _Value]:
    """Those that a program added, for which no record has a field."""
    return {key: value for key, value in entries.items() if key not in known}


class View(dict[str, _Value]):
    """A dictionary that hands itself to `write` whenever it is changed."""

    def __init__(
        self, entries: Mapping[str, _Value], write: Callable[["View[_Value]"], None]
    ) -> None:
        super().__init__(entries)
        self.write = write

    def __reduce__(self) -> tuple[type, tuple[dict[str, _Value]]]:
        return dict, (dict(self),)


def _writing(change: Callable[..., object]) -> Callable[..., object]:
    def method(view: View[object], *args: object, **kwargs: object) -> object:
        result = change(view, *args, **kwargs)
        view.write(view)
        return result

    return method


for _name in (
    "__setitem__",
    "__delitem__",
    "__ior__",
    "update",
    "setdefault",
    "pop",
    "popitem",
    "clear",
):
    setattr(View, _name, _writing(getattr(dict, _name)))


def with_codes(texts: Iterable[str], known: Iterable[Note] = ()) -> tuple[Note, ...]:
    codes = {note.text: note.code for note in known}
    return tuple(Note(codes.get(text, _UNCODED), text) for text in texts)


def with_axes(rows: Iterable[Row], layout: Layout) -> tuple[Row, ...]:
    """Collectives that recorded no axis get the one that their release read from their size."""

    def axis_of(work: Work) -> str:
        is_sharding = work.op in ("c10d::all_gather", "c10d::reduce_scatter")
        could_be_sharding = is_sharding and work.group_size == layout.dp
        return TP if work.group_size == layout.tp > 1 and not could_be_sharding else DP

    def placed(work: Work) -> Work:
        if work.axis or not work.group_size:
            return work
        return work._replace(axis=axis_of(work), group_stride=layout.spacing(axis_of(work)))

    return tuple(row._replace(work=tuple(map(placed, row.work))) for row in rows)
