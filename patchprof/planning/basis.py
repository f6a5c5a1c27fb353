"""From a plan's options to the request for one GPU that its sizings vary."""

from typing import Any

from ..results.layout import CP, EP, PP, TP
from ..sizing.options import ModelOptions, values_of
from ..sizing.request import Request, check_count
from .request import PlanOptions

# The options that a plan searches, unless they are given
CHOICES = (
    *("shard", "shard_group", TP, CP, PP, EP, "virtual_stages", "batch", "accumulation"),
    *("checkpointing", "chunked_loss"),
)
_SUIT_A_LAYOUT = ("global_batch", "accumulation", "virtual_stages", "shard_group")


def gpus_of(options: PlanOptions) -> int:
    """Options that cannot go together in any set-up are refused here, before any work."""
    given = _options_of_a_sizing(options)
    for name in ("gpus", TP):
        check_count(name, given[name])
    for name in _SUIT_A_LAYOUT:
        check_count(name, given.pop(name))
    gpus, width = given["gpus"], given[TP] or 1
    if options.decode and gpus and gpus > width:  # those that make no whole replica are left idle
        Request(**given | {"gpus": gpus - gpus % width})
        return gpus
    return Request(**given, train=not options.decode).layout.gpus


def on_one_gpu(options: PlanOptions, usual_precision: str, **changes: Any) -> Request:
    given = _options_of_a_sizing(options)
    for name in (*CHOICES, "gpus", "global_batch"):
        del given[name]
    if not (options.precision or options.dtype):
        given["precision"] = usual_precision
    if options.image is None and options.inputs is None and options.seq:
        given["image"] = "none"
    return Request(**(given | changes))


def _options_of_a_sizing(options: PlanOptions) -> dict[str, Any]:
    given = values_of(options, ModelOptions)
    for name in ("progress", "decode", "sequence_parallel"):  # which the plan sees to itself
        del given[name]
    return given
