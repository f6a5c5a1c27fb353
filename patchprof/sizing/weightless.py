"""Running a model's real code on the meta device.

Meta tensors have no values, yet models read some: masks, positions, lengths. Those follow from
constants and the token ids alone, so they are worked out on the CPU beside their meta tensors.
"""

import functools
import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture import internals
from ..capture.fallback import count_as_run
from ..capture.swap import Site, Swap
from ..capture.threads import local
from ..rules.lookup import operator_name
from ..rules.tensors import tensors_in

_LARGEST_KNOWN = 2**24  # bytes
_META = torch.device("meta")


class NeedsValuesError(RuntimeError):
    """A model cannot run without its weights."""

    def __init__(self, operator: str, problem: str) -> None:
        self.finding = f"{_running_module()} calls {operator}, which {problem}"
        super().__init__(f"{self.finding}; run it for real with --device cpu (device='cpu')")


class _Known(NamedTuple):
    storage: torch.UntypedStorage
    is_assumed: bool  # it follows from a choice, such as a router's, that was made up


class KnownValues(internals.OwnMode):
    supports_higher_order_operators = False

    def __init__(self) -> None:
        super().__init__()
        self._known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        self.notes: dict[str, str] = {}

    def forget(self, tensors: Any) -> None:
        for tensor in tensors_in(tensors):
            if tensor.is_meta:
                self._known.pop(tensor.untyped_storage(), None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(internals.qualified_name(operator))
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_meta]
        known = [self._known.get(tensor.untyped_storage()) for tensor in inputs]
        is_known, is_assumed = all(known), any(value.is_assumed for value in known if value)
        try:
            result = _on_meta(name, operator, args, kwargs)
        except RuntimeError as error:
            if not (inputs and _is_for_want_of_values(operator, error)):
                raise
            if not is_known:
                raise NeedsValuesError(name, "needs values that weightless tensors lack") from error
            return self._answer(operator, args, kwargs, is_assumed)
        if not operator.is_view:
            with local.state.unobserved():
                self._follow(name, operator, (args, kwargs), result, is_known, is_assumed)
        return result

    def _answer(self, operator: Any, args: Any, kwargs: Any, is_assumed: bool) -> Any:
        """Run on the CPU an operator whose result, or its shape, depends on values."""
        if is_assumed:
            self.notes.setdefault(
                "routing",
                f"{_running_module()} routes by values that are not known without weights, so"
                " tokens are assumed to be spread evenly over the choices",
            )
        with local.state.unobserved():
            answer = self._on_cpu(operator, args, kwargs)
            stays = kwargs.get("device", _META) != _META or internals.written_arguments(operator, args, kwargs)
            result = answer if stays else _map_tensors(lambda t: torch.empty_like(t, device=_META), answer)
            self._remember(result, answer, is_assumed)
        count_as_run(operator, args, kwargs, result)
        return result

    def _follow(self, name: str, operator: Any, call: Any, result: Any, is_known: bool, is_assumed: bool) -> None:
        written = internals.written_arguments(operator, *call)
        outputs = [tensor for tensor in tensors_in((result, written)) if tensor.is_meta]
        is_small = all(t.untyped_storage().nbytes() <= _LARGEST_KNOWN for t in outputs)
        is_arbitrary = torch.Tag.nondeterministic_seeded in operator.tags or "empty" in name
        if outputs and is_small and is_known and not is_arbitrary:
            try:
                self._remember(result, self._on_cpu(operator, *call), is_assumed)
                return
            except (RuntimeError, IndexError):  # the CPU is stricter, or lacks the kernel
                pass
        self.forget(written)
        if name == "topk" and is_small:
            self._remember(result[1], _even_choices(result[1], *call[0]), True)

    def _on_cpu(self, operator: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = _map_tensors(self._value, (args, kwargs))
        return operator(*args, **(kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs))

    def _value(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        storage = self._known[tensor.untyped_storage()].storage
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _remember(self, result: Any, answer: Any, is_assumed: bool) -> None:
        for tensor, value in zip(tensors_in(result), tensors_in(answer), strict=True):
            if not tensor.is_meta:
                continue
            key = tensor.untyped_storage()
            if key in self._known:  # written in place, or a view
                self._known[key] = _Known(self._known[key].storage, is_assumed)
            else:
                self._known[key] = _Known(torch.UntypedStorage(key.nbytes(), device="cpu"), is_assumed)
                self._value(tensor).copy_(value)


def _map_tensors(function: Any, value: Any) -> Any:
    return internals.tree_map(lambda x: function(x) if isinstance(x, Tensor) else x, value)


def _on_meta(name: str, operator: Any, args: Any, kwargs: Any) -> Any:
    if name != "_grouped_mm" or not args[0].is_meta or args[0].dtype == torch.bfloat16:
        return operator(*args, **kwargs)
    # Its meta kernel takes only bfloat16, though the real ones take more.
    with local.state.unobserved():
        narrow = operator(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    count_as_run(operator, args, kwargs, narrow)
    return narrow


def _is_for_want_of_values(operator: Any, error: RuntimeError) -> bool:
    by_tag = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return bool(by_tag) or isinstance(error, NotImplementedError) or "meta tensor" in str(error).lower()


def _even_choices(indices: Tensor, scores: Tensor, k: int, dim: int = -1, *_: Any) -> Tensor:
    """Each row picks the next `k` choices in turn."""
    shape = indices.movedim(dim, -1).shape
    picks = torch.arange(math.prod(shape), device="cpu") % max(scores.shape[dim], 1)
    return picks.view(shape).movedim(-1, dim)


def _running_module() -> str:
    if not local.state.stacks:
        return "the model"
    node = local.state.stacks[-1].locate().node
    name = ".".join(reversed([above.label for above in node.lineage() if above.parent]))
    return f"{name} ({node.type})" if name else "the model"


def _by_way_of_the_cpu(make: Any) -> Any:
    """``torch.tensor(data, device="meta")`` drops its data before any mode can see it."""

    @functools.wraps(make)
    def keeping_values(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        device = torch.device(kwargs.get("device") or torch.get_default_device())
        if device != _META or next(tensors_in(data), None) is not None:
            return make(data, *args, **kwargs)
        return make(data, *args, **kwargs | {"device": "cpu"}).to(_META)

    return keeping_values


_LITERALS = Swap(
    lambda: [
        Site(torch, name, make := getattr(torch, name), _by_way_of_the_cpu(make))
        for name in ("tensor", "as_tensor")
    ]
)


def _fused_attention(keys: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    """On meta torch spells attention out, and would keep every score matrix. Real devices do not."""
    mask, _, is_causal = (*rest, *(None, 0.0, False)[len(rest) :])
    can_fuse = query.dim() == 4 and query.shape[-1] == value.shape[-1] and query.shape[0] == key.shape[0]
    if not (query.is_meta and can_fuse) or (mask is not None and mask.requires_grad):
        operator = torch.ops.aten.scaled_dot_product_attention.default
        return internals.carry_on(operator, keys, query, key, value, *rest, **options)
    mask = None if mask is None else mask.to(query.dtype)
    return internals.fused_attention(query, key, value, attn_mask=mask, is_causal=is_causal)


@contextmanager
def weightless() -> Iterator[KnownValues]:
    with ExitStack() as cleanup:
        cleanup.callback(_LITERALS.disable)
        _LITERALS.enable()
        kernels = {"scaled_dot_product_attention": _fused_attention}
        cleanup.callback(internals.register_ahead_of_modes(kernels))
        yield cleanup.enter_context(KnownValues())
