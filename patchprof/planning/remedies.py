"""What would make a model fit, where no set-up does. Each remedy is tried before it is named."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.nn import Module

from ..results.layout import Layout
from ..results.spelling import spelled, spelled_together
from ..sizing.errors import ImpossibleError
from ..sizing.limits import MOST_GPUS
from .basis import CHOICES
from .replica import WIDTHS, Replica, last_good
from .request import PlanOptions
from .search import Search
from .sentences import counted
from .server import Model, Server

_USUAL_RANK = 16  # of the adapters
_DOUBLINGS = 10  # of the GPUs


def sentence(found: Iterator[str], tried: str) -> str:
    if remedies := "; or ".join(found):
        return f"What would fit: {remedies}."
    return f"It would not fit with {tried} either. A shorter {spelled('seq')} might."


def for_training(model: str | Module, search: Search, gpus: int) -> Iterator[str]:
    """In the set-ups that need the least memory."""
    unset: dict[str, Any] = dict.fromkeys(CHOICES)
    free = replace(search.given, **unset)
    if _fits(Search(search.clock, search.base, free, is_frugal=True), gpus):
        yield "leaving those choices to the plan"
        return
    any_batch = Search(search.clock, search.base, replace(free, global_batch=None), is_frugal=True)
    more = (gpus * 2**n for n in range(1, _DOUBLINGS + 1) if gpus * 2**n <= MOST_GPUS)
    if count := next((count for count in more if _fits(any_batch, count)), None):
        yield f"{counted(count, 'GPU')} ({spelled('gpus', count)})"
    lora: dict[str, Any] = {"lora": free.lora or _USUAL_RANK}
    for name, changes in (("LoRA", lora), ("QLoRA", lora | {"quantize": "nf4"})):
        if any(getattr(free, key) != value for key, value in changes.items()):
            adapted = replace(free, precision=None, dtype=None, **changes)
            with suppress(ImpossibleError, ImportError):
                if _fits(Search.of(model, adapted, search.clock.cluster, is_frugal=True), gpus):
                    yield f"{name} ({spelled_together(**changes)})"
                    return


def _fits(search: Search, gpus: int) -> bool:
    return any(one.time for alike in search.candidates(gpus) for one in alike)


def for_serving(model: str | Module, options: PlanOptions, nearest: Replica) -> Iterator[str]:
    """Replicas add no room, so only fewer requests, a wider replica or smaller weights can."""
    batch, served, tp = options.concurrency or 1, nearest.server.model, nearest.server.layout.tp

    def fits(model: Model, tp: int) -> bool:
        with suppress(ImpossibleError):
            return nearest.cluster.holds(Server(model, Layout(tp=tp)).peak_bytes(batch))
        return False

    if most := last_good(batch, nearest.holds):
        yield f"fewer requests at once on {counted(tp, 'GPU')} ({spelled('concurrency', most)})"
    if wider := next((n for n in WIDTHS if n > tp and fits(served, n)), None):
        flags = {"tp": wider} if options.rate else {"gpus": wider, "tp": wider}
        yield f"{counted(wider, 'GPU')} a replica ({spelled_together(**flags)})"
    for name in ("nf4",) if served.asked.quantize else ("fp8", "nf4"):
        with suppress(ImpossibleError):
            if fits(Model.of(model, replace(options, quantize=name), nearest.cluster.half), tp):
                yield f"quantised weights ({spelled('quantize', name)})"
                return
