"""The values of those meta tensors that do not depend on weights.

Meta tensors have no values, yet models read some: masks, positions, lengths. Those follow from
constants and the token ids alone, so they are worked out on the CPU beside their meta tensors.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture import internals
from ..capture.fallback import count_as_run
from ..capture.threads import local
from ..rules.lookup import operator_name
from ..rules.tensors import tensors_in

_LARGEST_KNOWN = 2**24  # bytes
_META = torch.device("meta")
_FAMILIAR = {"_local_scalar_dense": "item() or bool()", "_to_copy": "cpu() or tolist()"}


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

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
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
                raise NeedsValuesError(
                    _FAMILIAR.get(name, name), "needs values that weightless tensors lack"
                ) from error
            return self._answer(operator, args, kwargs, is_assumed)
        if not operator.is_view:
            call = args, kwargs
            local.state.unobserved(self._follow, name, operator, call, result, is_known, is_assumed)
        return result

    def _answer(self, operator: Any, args: Any, kwargs: Any, is_assumed: bool) -> Any:
        """Run on the CPU an operator whose result, or its shape, depends on values."""
        if is_assumed:
            self.notes.setdefault(
                "routing",
                f"{_running_module()} routes by values that are not known without weights, so"
                " tokens are assumed to be spread evenly over the choices",
            )
        result = local.state.unobserved(self._work_out, operator, args, kwargs, is_assumed)
        count_as_run(operator, args, kwargs, result)
        return result

    def _work_out(self, operator: Any, args: Any, kwargs: Any, is_assumed: bool) -> Any:
        result = answer = self._on_cpu(operator, args, kwargs)
        is_moved = kwargs.get("device", _META) != _META
        if not (is_moved or internals.written_arguments(operator, args, kwargs)):
            result = _map_tensors(lambda t: torch.empty_like(t, device=_META), answer)
        self._remember(result, answer, is_assumed)
        return result

    def _follow(
        self, name: str, operator: Any, call: Any, result: Any, is_known: bool, is_assumed: bool
    ) -> None:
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
        if name in ("topk", "argmax", "max") and is_small and outputs and call[0][1:]:
            self._assume_even_choices(name, outputs[-1], *call[0])

    def _assume_even_choices(self, name: str, indices: Tensor, scores: Tensor, *args: Any) -> None:
        """Each row takes the next choices in turn, as a well-balanced router would."""
        dim = (*args, -1)[1] if name == "topk" else args[0]
        if isinstance(dim, int) and scores.numel() and scores.dim():
            along = dim if indices.dim() == scores.dim() else None
            shape = indices.shape if along is None else indices.movedim(along, -1).shape
            picks = torch.arange(indices.numel(), device="cpu").view(shape) % scores.shape[dim]
            self._remember(indices, picks if along is None else picks.movedim(-1, along), True)

    def _on_cpu(self, operator: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = _map_tensors(self._value, (args, kwargs))
        return operator(
            *args, **(kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs)
        )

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
                self._known[key] = _Known(
                    torch.UntypedStorage(key.nbytes(), device="cpu"), is_assumed
                )
                self._value(tensor).copy_(value)


def _map_tensors(function: Any, value: Any) -> Any:
    return internals.tree_map(lambda x: function(x) if isinstance(x, Tensor) else x, value)


def _on_meta(name: str, operator: Any, args: Any, kwargs: Any) -> Any:
    if name != "_grouped_mm" or not args[0].is_meta or args[0].dtype == torch.bfloat16:
        return operator(*args, **kwargs)
    # Its meta kernel takes only bfloat16, though the real ones take more.
    first, second, *rest = args
    narrow = local.state.unobserved(
        lambda: operator(first.bfloat16(), second.bfloat16(), *rest, **kwargs).to(first.dtype)
    )
    count_as_run(operator, args, kwargs, narrow)
    return narrow


def _is_for_want_of_values(operator: Any, error: RuntimeError) -> bool:
    by_tag = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return (
        bool(by_tag)
        or isinstance(error, NotImplementedError)
        or "meta tensor" in str(error).lower()
    )


def _running_module() -> str:
    if not local.state.stacks:
        return "the model"
    node = local.state.stacks[-1].locate().node
    name = ".".join(reversed([above.label for above in node.lineage() if above.parent]))
    return f"{name} ({node.type})" if name else "the model"
