"""`plan`: from a model and some GPUs to the ways of training or serving it."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast

from torch.nn import Module

from ..hardware.estimate import Efficiencies
from ..results import amounts
from ..results.spelling import spelled
from ..sizing.options import taking
from ..sizing.request import check_count
from .cluster import Cluster
from .request import Device, PlanOptions
from .result import Plan
from .serving import Serving
from .training import Training

_Value = TypeVar("_Value")
_NEVER = 10**6  # collections of the younger objects before a full one
_FOR_SERVING = ("output", "concurrency", "rate", "latency", "cache_dtype")
_FOR_TRAINING = (
    *("tokens", "shard", "shard_group", "lora", "pp", "virtual_stages", "cp", "batch"),
    *("accumulation", "global_batch", "checkpointing", "chunked_loss"),
)


@taking(PlanOptions)
def plan(model: str | Module, options: PlanOptions) -> Plan:
    """The few ways worth choosing between to train a model, or with `decode` to serve it.

    The best is first. The table prints, gives its ``rows()`` and ``launch`` settings, and saves
    like any other. An option of `size` that is given, such as `tp`, is the only value to be tried.

    Args:
        model: a spec such as ``"hf:FOLDER"``, or a module.
        hardware: a device's name, or its `Peaks`. For serving, it may be a list to compare.
        gpus: how many there are.
        seq: the tokens in a sample, or in a prompt.
        global_batch: the samples in one update. Without it, each set-up has the largest that fits.
        tokens: how many to train on, such as ``"1T"``, for the days and GPU-hours.
        precision: by default mixed for a full training, and otherwise 16 bits throughout.
        decode: plan for serving.
        output: the tokens that each request generates.
        concurrency: the requests that one replica runs at once.
        rate: the requests a second to serve, from which the plan works out the GPUs.
        latency: the most seconds that each token after the first may take.
        cache_dtype: "fp8" keeps the KV cache in 8 bits.
        price: of a GPU-hour, or a list with one for each kind of `hardware`.
        efficiencies: those of `Profile.estimated_seconds`, by name.
    """
    _check(options)
    # A server replays its kernels from CUDA graphs, so the host does not hold it up.
    usual = {"launch": 0.0} if options.decode else {}
    efficiencies = Efficiencies.of({**usual, **(options.efficiencies or {})})
    devices: list[Device] = _listed(options.hardware)
    prices: list[float | None] = _listed(options.price)
    prices *= len(devices) if len(prices) == 1 else 1
    if not devices or len(prices) != len(devices):
        raise ValueError(f"give some kind of GPU, with one {spelled('price')} or one for each")
    for price in prices:
        _check_amount("price", price)
    clusters = [
        Cluster(one, efficiencies, price) for one, price in zip(devices, prices, strict=True)
    ]
    if clusters[1:] and not options.decode:
        raise ValueError("only a plan for serving compares kinds of GPU; make one plan for each")
    with _collecting_rarely():
        if options.decode:
            return Serving(model, options, clusters).plan()
        return Training(model, options, clusters[0], _token_count(options.tokens)).plan()


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A plan makes millions of small objects, and each full collection walks all of torch's."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _listed(given: _Value | Sequence[_Value]) -> list[_Value]:
    return list(given) if isinstance(given, list | tuple) else [cast(_Value, given)]


def _check(options: PlanOptions) -> None:
    decode = spelled("decode", True)
    for name in _FOR_TRAINING if options.decode else _FOR_SERVING:
        if getattr(options, name) is not None:
            use = f"training; drop it or {decode}" if options.decode else f"serving; add {decode}"
            raise ValueError(f"{spelled(name)} is for {use}")
    if not options.sequence_parallel:
        raise ValueError("a plan always splits the sequence under tp; size the model to do without")
    for name in ("rate", "latency"):
        _check_amount(name, getattr(options, name))
    for name in ("output", "concurrency"):
        check_count(name, getattr(options, name))
    rate, tp, ep = (spelled(name) for name in ("rate", "tp", "ep"))
    for is_wrong, problem in (
        (
            options.rate and not options.output,
            f"{rate} needs the tokens that a request generates; add {spelled('output')}",
        ),
        (
            options.rate and options.gpus,
            f"{rate} decides the number of GPUs; drop it or {spelled('gpus')}",
        ),
        (
            options.output and options.inputs is not None,
            f"give a request's prompt by its length, with {spelled('seq')}",
        ),
        (
            options.decode and (options.tp or 0) % (options.ep or 1),
            f"a server spreads the experts over one replica, so {ep} must divide {tp}",
        ),
        (
            options.decode and str(options.precision).lower().startswith(("fp8", "bf16-master")),
            f"{spelled('precision', options.precision)} is for training; for FP8 weights"
            f" give {spelled('quantize', 'fp8')}",
        ),
        (
            options.decode and options.optimizer != PlanOptions.optimizer,
            f"{spelled('optimizer')} is for training; drop it or {decode}",
        ),
        (
            options.price and not (options.decode or options.tokens),
            f"a training run's cost needs its length; add {spelled('tokens')}",
        ),
    ):
        if is_wrong:
            raise ValueError(problem)


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _check_amount(name: str, value: object) -> None:
    if value is not None and not _is_amount(value):
        raise ValueError(f"{spelled(name)} takes a number above zero, not {value!r}")


def _token_count(tokens: float | str | None) -> float | None:
    count = amounts.parse_quantity(tokens, unit="tokens") if isinstance(tokens, str) else tokens
    if count is not None and not _is_amount(count):
        raise ValueError(f'tokens is a number above zero, or text such as "1T"; got {tokens!r}')
    return count
