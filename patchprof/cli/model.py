"""``patchprof model``: one sizing, or a sweep of them."""

import logging
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import product

from ..reports.output import emit, write_whole
from ..reports.profile import SUFFIXES, TABLE_SUFFIXES
from .outputs import Outputs
from .progress import progress

_PASSED_ON = (
    *("inputs", "device", "dtype", "train", "optimizer", "checkpointing", "lora", "lora_targets"),
    *("decode", "repeat", "trust_remote_code"),
)


def size_model(options: Namespace) -> int:
    points = list(product(options.batch or [None], options.seq or [None]))
    outputs = Outputs(options, [*TABLE_SUFFIXES, ".txt"] if points[1:] else SUFFIXES)
    if options.optimizer and not options.train:
        raise ValueError("an optimizer only matters to training; add --train")
    given = {key: value for key in _PASSED_ON if (value := getattr(options, key)) is not None}
    with progress("loading") as stage, nullcontext() if options.traceback else _libraries_hushed():
        from ..sizing.measure import size

        profiles = {
            (batch, seq): size(options.spec, batch=batch, seq=seq, progress=stage, **given)
            for batch, seq in points
        }
    if not points[1:]:
        return outputs.deliver(profiles[points[0]])
    from ..reports.sweep import render

    for path in outputs.paths:
        format = TABLE_SUFFIXES.get(path.suffix.lower(), "text")
        write_whole(path, render(profiles, format, outputs.convention, outputs.device))
    emit(render(profiles, "text", outputs.convention, outputs.device))
    return max(map(outputs.judge, profiles.values()))


@contextmanager
def _libraries_hushed() -> Iterator[None]:
    """Their advice is about weights and speed, and a sizing has neither."""
    try:
        logging.disable(logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("default", "patchprof")
            yield
    finally:
        logging.disable(logging.NOTSET)
