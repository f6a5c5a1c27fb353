"""Input shapes as people type them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_FORM = re.compile(
    r"(?:([A-Za-z_]\w*)\s*=)?\s*(?:torch\.Size)?[(\[\s]*(.*?)[)\]\s]*(?::\s*([\w.]+))?", re.DOTALL
)
_SEPARATOR = re.compile(r"\s*[x,*\u00d7]\s*|\s+", re.IGNORECASE)


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: str | None = None  # None: the model's own
    name: str | None = None  # None: it is passed by position


def parse_input(given: str | Sequence[int]) -> Input:
    """``1x3x224x224``, ``1,3,224,224`` or ``(1, 3, 224, 224)``; in full, ``name=SHAPE:dtype``."""
    match = _FORM.fullmatch(str(given).strip())
    sizes = _SEPARATOR.split(match[2].rstrip(", ")) if match else []
    if not match or not all(re.fullmatch(r"[0-9]{1,12}", size) and int(size) for size in sizes):
        raise ValueError(
            f"{given!r} is not an input shape; write positive sizes like 1x3x224x224,"
            " 1x128:int64 or input_ids=1x128:int64"
        )
    return Input(tuple(map(int, sizes)), match[3], match[1])
