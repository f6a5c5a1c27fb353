"""The share of a model's tokens that its mask marks as padding."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import cast

from torch import Tensor
from torch.nn import Module

from ... import compat
from ...results.records import FORWARD, Padding, Shape
from ...rules.masks import KEPT_SHARES
from ...rules.tensors import has_values, tensors_in
from ..events import Fields, Inputs, Observer, StackView
from ..tree import Node

_TOKENS, _PADDING = "attention_mask", "padding_mask"  # what a true entry marks, by the name's end


class PaddingMasks(Observer):
    """Reads the first mask that goes with a model call's own tokens. It never waits for a GPU."""

    def __init__(self) -> None:
        self._node: Node | None = None
        self._shape: Shape = ()
        self._tokens = 0
        self._padded: int | Tensor = 0
        self._is_looking = False

    def module_called(self, stack: StackView, inputs: object) -> None:
        node, module = stack.top.node, stack.top.node.module()
        # Under vmap, a count would be a tensor that cannot outlive the transform.
        if stack.top.phase != FORWARD or module is None or compat.transforms_are_on():
            return
        self._is_looking |= is_model_call(stack)
        if self._is_looking and self._node in (None, node):
            ranks = [tensor.dim() for tensor in tensors_in(inputs)]
            if len(ranks) > 1 and 2 in ranks:  # reading a signature is slow
                self._read(node, by_name(module, inputs))

    def _read(self, node: Node, arguments: Mapping[str, object]) -> None:
        for name, mask in arguments.items():
            is_named = name.endswith((_TOKENS, _PADDING))
            if is_named and type(mask) is Tensor and _goes_with_tokens(mask, arguments):
                if (padded := _padded(mask, name.endswith(_PADDING))) is not None:
                    self._padded += padded
                    self._tokens += mask.numel()
                    self._node, self._shape, self._is_looking = node, tuple(mask.shape), False
                return

    def profile_fields(self, names: dict[Node, str]) -> Fields:
        self._padded = int(self._padded)
        if self._node not in names or not self._padded:
            return {}
        return {"padding": Padding(names[self._node], self._shape, self._tokens, self._padded)}


def is_model_call(stack: StackView) -> bool:
    """Whether no other module made the call on top."""
    return stack.beneath is None or not stack.beneath[3].node.in_model


def by_name(module: Module, inputs: object) -> dict[str, object]:
    """A call's arguments, with the names that those given by position have in its forward."""
    args, kwargs = cast(Inputs, inputs)
    names = [str(position) for position in range(len(args or ()))]
    with suppress(TypeError, ValueError):  # TorchScript has no signature
        names[:0] = list(inspect.signature(module.forward).parameters)
    return dict(zip(names, args or (), strict=False)) | (kwargs or {})


def _goes_with_tokens(mask: Tensor, arguments: Mapping[str, object]) -> bool:
    """A decode step's mask covers its cache too, and a square bias is of pairs of tokens."""
    others = (one for one in tensors_in(arguments) if one is not mask and not one.is_nested)
    return mask.dim() == 2 and any(sorted(one.shape[:2]) == sorted(mask.shape) for one in others)


def _padded(mask: Tensor, marks_padding: bool) -> int | Tensor | None:
    """A mask with negative entries is added to the scores, so those are padding by any name."""
    if not has_values(mask):
        share = KEPT_SHARES.get(mask.untyped_storage())
        if share is None or share == marks_padding:
            return None
        return round((share if marks_padding else 1 - share) * mask.numel())
    padded = (mask != 0) == marks_padding
    if mask.is_floating_point():
        padded = (mask < 0).where((mask < 0).any(), padded)
    # With an empty sample and no full one, the mask more likely means the reverse of its name.
    is_doubtful = padded.all(1).any() & padded.any(1).all()
    return padded.count_nonzero() * ~is_doubtful
