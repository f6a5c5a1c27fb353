"""The values of those meta tensors that do not depend on weights.

Meta tensors have no values, yet models read some: masks, positions, lengths. Those follow from
constants and the token ids alone, so they are worked out on the CPU beside their meta tensors.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ... import compat
from ...capture import count_as_run, frames, receiver, unobserved
from ...compat import meta
from ...compat.meta import Args, Call, Kwargs, Operator
from ...results.records import Note
from ...rules.lookup import operator_name
from ...rules.tensors import tensors_in
from ..errors import NeedsValuesError
from . import masks, meta_kernels
from .meta_kernels import map_tensors

LARGEST_KNOWN = 2**24  # bytes
_AXES = 4  # a token's positions, in a model that also places it in a video
_LARGEST_FILLED = 2**16  # bytes of floats; larger ones are gradients and optimizer state
_META = torch.device("meta")
_FAMILIAR = {"_local_scalar_dense": "item() or bool()", "_to_copy": "cpu() or tolist()"}
# These read no value of their first argument.
_SHAPED_LIKE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITING = {"copy", "fill", "zero"}
_SELECTING = ("index", "masked_select")
_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}
_EVEN = (
    "routes by values that are not known without weights, so tokens are assumed to be spread"
    " evenly over the choices"
)


class _Known(NamedTuple):
    storage: torch.UntypedStorage
    assumption: str  # what the report says of a module that reads it, if it was made up


class KnownValues(compat.OwnMode):
    supports_higher_order_operators = False

    def __init__(self) -> None:
        super().__init__()
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, _Known] = (
            weakref.WeakKeyDictionary()
        )
        self.masks = masks.Masks(self.value_if_known)
        self._names: dict[int, str] = {}
        self._is_paused, self._largest_known = False, LARGEST_KNOWN
        self._most_integers = 0  # in a known tensor that is over the usual limit
        self.largest = 0  # the bytes of the largest result so far
        self.shared_heads: tuple[int, int] | None = None  # attention's, of queries and of keys
        self.notes: dict[str, Note] = {}  # by assumption

    def adopt(self, model: Module) -> None:
        """How the weights start says nothing of trained ones, so their values are forgotten."""
        self._names = {id(module): name for name, module in model.named_modules()}
        self.forget([weight for weight in model.parameters() if not is_lazy(weight)])
        self.notes.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For code that makes weights from zeros, which would take real memory to follow."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    @contextmanager
    def forgetting_large(self) -> Iterator[None]:
        """For building a model that will not run. Each router's zeros would take real memory."""
        self._largest_known = _LARGEST_FILLED
        try:
            yield
        finally:
            self._largest_known = LARGEST_KNOWN

    def assume(self, tensor: Tensor, assumption: str) -> None:
        if known := self._known.get(tensor.untyped_storage()):
            self._known[tensor.untyped_storage()] = known._replace(assumption=assumption)

    def forget_all(self) -> None:
        """A sharded model lies in reference cycles, so its tensors outlive the sizing."""
        self._known.clear()

    def forget(self, tensors: object) -> None:
        for tensor in tensors_in(tensors):
            if _has_meta_storage(tensor):
                self._known.pop(tensor.untyped_storage(), None)

    def __torch_dispatch__(
        self,
        operator: Operator,
        types: tuple[type, ...],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            if operator.namespace != "c10d":
                return NotImplemented  # its work on the tensors inside it comes back here
            args = map_tensors(compat.local_shard, args)
        # DTensor tries each operator on fake tensors first.
        if operator.is_view or compat.is_faking():
            return operator(*args, **kwargs)
        name = _name_of(operator)
        if self._is_paused:
            return meta_kernels.run(name, operator, args, kwargs)
        tensors = list(tensors_in((args, kwargs)))
        if kwargs.get("layout") in _SPARSE or any(one.layout in _SPARSE for one in tensors):
            return self._on_sparse(name, operator, args, kwargs)
        inputs = [tensor for tensor in tensors if tensor.is_meta]
        known = [self._known.get(tensor.untyped_storage()) for tensor in _read(name, args, inputs)]
        is_known, assumption = all(known), max((v.assumption for v in known if v), default="")
        try:
            result = meta_kernels.run(name, operator, args, kwargs)
        except RuntimeError as error:
            if inputs and (strays := _strays(operator, args, kwargs)):
                moved = unobserved(map_tensors, partial(self._moved, strays), (args, kwargs))
                return self.__torch_dispatch__(operator, types, *moved)
            if not (inputs and _is_for_want_of_values(operator, error)):
                raise
            if not is_known and name == "_local_scalar_dense" and _is_in_an_optimizer():
                return 1.0  # Adafactor reads norms, which set its step's size and not its cost
            if not is_known:
                return self._select(name, operator, args, kwargs, error)
            return self._answer(operator, args, kwargs, assumption)
        if operator.namespace != "c10d":
            unobserved(self._follow, name, operator, (args, kwargs), result, is_known, assumption)
        return result

    def _on_sparse(self, name: str, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        """A model may be built with one. On meta it has no elements, so its work has no cost."""
        if self._names:
            raise NeedsValuesError(name, "takes or makes a sparse tensor", self._caller())
        return operator(*args, **kwargs)

    def _moved(self, strays: set[int], tensor: Tensor) -> Tensor:
        if id(tensor) not in strays:
            return tensor
        moved = torch.empty_like(tensor, device=_META)
        if self._is_small(moved):
            self._remember(moved, tensor, "")
        return moved

    def _select(
        self, name: str, operator: Operator, args: Args, kwargs: Kwargs, error: Exception
    ) -> Tensor:
        """The shape of ``x[mask]`` follows from the mask alone."""
        choosers = [x for x in tensors_in(args[1:]) if x.is_meta]
        known = [self._known.get(tensor.untyped_storage()) for tensor in choosers]
        if name not in _SELECTING or not all(known):
            problem = "needs real values, which a run without weights lacks"
            raise NeedsValuesError(_FAMILIAR.get(name, name), problem, self._caller()) from error
        self._note(max((one.assumption for one in known if one), default=""))
        result = unobserved(self._selection, name, *args)
        count_as_run(operator, args, kwargs, result)
        return result

    def _selection(self, name: str, x: Tensor, chooser: Any) -> Tensor:
        if name == "masked_select":
            mask = self._value(chooser)
            repeats = torch.broadcast_shapes(x.shape, mask.shape).numel() // max(mask.numel(), 1)
            return x.new_empty(int(mask.count_nonzero()) * repeats)
        indices: list[Tensor | None] = []
        for index in chooser:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            indices += self._value(index).nonzero().to(_META).unbind(1) if is_mask else [index]
        return torch.ops.aten.index(x, indices)

    def _note(self, assumption: str) -> None:
        if assumption and assumption not in self.notes:
            self.notes[assumption] = Note("assumed_values", f"{self._caller()} {assumption}")

    def _answer(self, operator: Operator, args: Args, kwargs: Kwargs, assumption: str) -> object:
        """Run on the CPU an operator whose result, or its shape, depends on values."""
        self._note(assumption)
        result = unobserved(self._work_out, operator, args, kwargs, assumption)
        count_as_run(operator, args, kwargs, result)
        return result

    def _work_out(self, operator: Operator, args: Args, kwargs: Kwargs, assumption: str) -> object:
        result = answer = self._on_cpu(operator, args, kwargs)
        is_moved = kwargs.get("device", _META) != _META
        if not (is_moved or compat.written_arguments(operator, args, kwargs)):
            result = map_tensors(lambda t: torch.empty_like(t, device=_META), answer)
        self._remember(result, answer, assumption)
        return result

    def _follow(
        self,
        name: str,
        operator: Operator,
        call: Call,
        result: object,
        is_known: bool,
        assumption: str,
    ) -> None:
        is_mutating = meta.is_mutating(operator)
        written = compat.written_arguments(operator, *call) if is_mutating else []
        outputs = [tensor for tensor in tensors_in((result, written)) if tensor.is_meta]
        if name == "_to_copy" and not call[0][0].is_meta and call[0][0].dtype == torch.int64:
            self._most_integers = max(self._most_integers, _AXES * call[0][0].numel())
        if name == "_to_copy" and outputs and not call[0][0].is_meta:
            masks.note_nonzero_share(call[0][0], outputs[0])
        is_small = all(map(self._is_small, outputs))
        if is_known and is_small and outputs and not _is_arbitrary(name, operator):
            try:
                self._remember(result, self._on_cpu(operator, *call), assumption)
                return
            except (RuntimeError, IndexError):  # the CPU is stricter, or lacks the kernel
                pass
        if not is_small:
            self.masks.follow(name, operator, call, outputs)
        self.forget(written)
        if name in ("topk", "argmax", "argmin", "max") and is_small and outputs and call[0][1:]:
            self._assume_even_choices(name, outputs[-1], *call[0])

    def _is_small(self, tensor: Tensor) -> bool:
        """Positions and padding masks are followed however many tokens the input has."""
        size = tensor.untyped_storage().nbytes()
        self.largest = max(self.largest, size)
        is_by_token = (
            not tensor.is_floating_point() and size <= self._most_integers * tensor.itemsize
        )
        return size <= self._largest_known or is_by_token

    def _assume_even_choices(self, name: str, indices: Tensor, scores: Tensor, *args: Any) -> None:
        """Each row takes the next choices in turn, as a well-balanced router would."""
        dim = (*args, -1)[1] if name == "topk" else args[0]
        if isinstance(dim, int) and scores.numel() and scores.dim():
            along = dim if indices.dim() == scores.dim() else None
            shape = indices.shape if along is None else indices.movedim(along, -1).shape
            picks = torch.arange(indices.numel(), device="cpu").view(shape) % scores.shape[dim]
            self._remember(indices, picks if along is None else picks.movedim(-1, along), _EVEN)

    def _on_cpu(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        name = _name_of(operator)
        if name in _OVERWRITING and args[0].is_meta:
            key = args[0].untyped_storage()
            if key not in self._known:
                self._known[key] = _Known(torch.UntypedStorage(key.nbytes(), device="cpu"), "")
        elif name in _SHAPED_LIKE:  # which may be far larger than the result
            like = torch.empty((), dtype=args[0].dtype, device="cpu").expand(args[0].shape)
            args = like, *args[1:]
        args, kwargs = map_tensors(self._value, (args, kwargs))
        return operator(
            *args, **(kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs)
        )

    def _value(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        storage = self._known[tensor.untyped_storage()].storage
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def value_if_known(self, tensor: Tensor) -> Tensor | None:
        known = self._known.get(tensor.untyped_storage()) if tensor.is_meta else None
        return (
            self._value(tensor) if not tensor.is_meta or (known and not known.assumption) else None
        )

    def _remember(self, result: object, answer: object, assumption: str) -> None:
        for tensor, value in zip(tensors_in(result), tensors_in(answer), strict=True):
            if not _has_meta_storage(tensor):
                continue
            key = tensor.untyped_storage()
            if key in self._known:  # written in place, or a view
                self._known[key] = _Known(self._known[key].storage, assumption)
            else:
                self._known[key] = _Known(
                    torch.UntypedStorage(key.nbytes(), device="cpu"), assumption
                )
                self._value(tensor).copy_(value)

    def _caller(self) -> str:
        modules = (owner for frame in frames() if isinstance(owner := receiver(frame), Module))
        module = next((module for module in modules if id(module) in self._names), None)
        name = self._names.get(id(module))
        return f"{name} ({type(module).__name__})" if name else "the model"


@cache
def _name_of(operator: Operator) -> str:
    return operator_name(compat.qualified_name(operator))


def _has_meta_storage(tensor: Tensor) -> bool:
    return tensor.is_meta and tensor.layout not in _SPARSE


def _read(name: str, args: Args, inputs: list[Tensor]) -> list[Tensor]:
    """The inputs whose values decide an operator's result."""
    if not (inputs and (name in _SHAPED_LIKE or name in _OVERWRITING) and args[0] is inputs[0]):
        return inputs
    first = inputs[0]
    if name.startswith("new_"):
        return inputs[1:]
    is_whole = name in _SHAPED_LIKE or first.nbytes == first.untyped_storage().nbytes()
    is_cheap = not first.is_floating_point() or first.nbytes <= _LARGEST_FILLED
    return inputs[1:] if is_whole and is_cheap else inputs


def _strays(operator: Operator, args: Args, kwargs: Kwargs) -> set[int]:
    """The ids of a call's real tensors, such as a global or one that was made with no device.

    One that it writes or trains is left, so that the call fails.
    """
    written = set(map(id, tensors_in(compat.written_arguments(operator, args, kwargs))))
    real = (one for one in tensors_in((args, kwargs)) if not (one.is_meta or one.requires_grad))
    return {id(one) for one in real if one.dim()} - written


def _is_arbitrary(name: str, operator: Operator) -> bool:
    is_foreign = operator.namespace.startswith("_c10d")  # its result comes from other ranks
    return is_foreign or torch.Tag.nondeterministic_seeded in operator.tags or "empty" in name


def _is_in_an_optimizer() -> bool:
    return any(isinstance(receiver(frame), torch.optim.Optimizer) for frame in frames())


def _is_for_want_of_values(operator: Operator, error: RuntimeError) -> bool:
    by_tag = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return (
        bool(by_tag)
        or isinstance(error, NotImplementedError)
        or "meta tensor" in str(error).lower()
    )
