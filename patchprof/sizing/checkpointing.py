"""Recomputing a block's activations in backward: all of them, or only the cheap ones."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from torch.utils.checkpoint import (
    CheckpointPolicy,
    SelectiveCheckpointContext,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from .. import compat
from ..compat import Overload
from .errors import blaming, name_of
from .structure import Structure

REENTRANT, SELECTIVE = "reentrant", "selective"
_MATMULS = ("aten::mm", "aten::addmm", "aten::linear")
_COSTLY = (
    "aten::_scaled_dot_product",
    "_c10d_functional::reduce_scatter",
    "_c10d_functional::all_to",
)


def enable(structure: Structure, style: bool | str) -> None:
    """By the model's own switch if it has one for this style, and otherwise by its blocks."""
    is_reentrant = style == REENTRANT
    with blaming(f"{name_of(structure.model)} refused checkpointing"):
        family = structure.family
        if style == SELECTIVE and family.enable_selective_checkpointing(_selective_contexts):
            return
        if style != SELECTIVE and family.enable_checkpointing(is_reentrant):
            return
    options = {"context_fn": _selective_contexts} if style == SELECTIVE else {}
    recompute = partial(checkpoint, use_reentrant=is_reentrant, **options)
    for name in structure.require_blocks("checkpointing"):
        block = structure.modules[name]
        block.forward = partial(_checkpointed, recompute, block.forward)


def _checkpointed(
    recompute: Callable[..., object],
    forward: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """A list is copied, since its caller may add to it before it is read again."""
    return recompute(partial(forward, **kwargs), *(a[:] if type(a) is list else a for a in args))


def _selective_contexts() -> tuple[AbstractContextManager[object], ...]:
    """As torchtitan chooses: keep attention, collectives' results and every other matmul."""
    matmuls: Counter[bool] = Counter()

    def policy(
        context: SelectiveCheckpointContext, operator: Overload, *args: object, **kwargs: object
    ) -> CheckpointPolicy:
        name = compat.qualified_name(operator)
        matmuls[context.is_recompute] += name in _MATMULS
        is_kept = (
            matmuls[context.is_recompute] % 2 if name in _MATMULS else name.startswith(_COSTLY)
        )
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
