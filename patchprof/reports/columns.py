"""The columns that a report can have, and how each reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..results import units


class Column(NamedTuple):
    title: str
    show: Callable[[Any], str]
    is_text: bool = False


def _shapes(shapes: Any) -> str:
    listed = ", ".join(map(units.shape, shapes[:4]))
    return listed if len(shapes) <= 4 else f"{listed} and {len(shapes) - 4} more"


def _text(title: str, show: Callable[[Any], str] = str) -> Column:
    return Column(title, show, is_text=True)


_whole, _percent = "{:,}".format, "{:.1%}".format
COLUMNS = {
    **{key: _text(key) for key in ("module", "type", "operator", "kind", "parameter", "phase")},
    **{key: _text(key) for key in ("dtype", "bound")},
    "op": _text("operator"),
    "tied_to": _text("tied to"),
    "shape": _text("shape", units.shape),
    "input_shapes": _text("inputs", _shapes),
    "output_shapes": _text("outputs", _shapes),
    **{key: Column(key, _whole) for key in ("depth", "modules", "calls", "uncounted")},
    **{key: Column(key, units.count) for key in ("params", "trainable")},
    "macs": Column("MACs", units.count),
    "flops": Column("FLOPs", units.count),
    "own_macs": Column("own MACs", units.count),
    "own_flops": Column("own FLOPs", units.count),
    "flops_share": Column("%", _percent),
    "seconds": Column("time", units.duration),
    "seconds_share": Column("%", _percent),
    "param_bytes": Column("weights", units.size),
    "buffer_bytes": Column("buffers", units.size),
    "saved_bytes": Column("saved", units.size),
    "activation_bytes": Column("output size", units.size),
    "bytes_moved": Column("moved (est.)", units.size),
    "intensity": Column("FLOPs/byte", "{:,.1f}".format),
}


def cell(key: str, value: Any) -> str:
    return "" if value is None else COLUMNS[key].show(value)
