"""Copying a user's module, so that nothing in the copy leads back to the original."""

import copy
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from .. import compat
from ..compat.meta import script_attributes, set_script_attribute
from .errors import is_our_fault

Copies = dict[int, Any]  # deepcopy's memo: by the original's id

_CONTAINERS = (list, tuple, set, frozenset, deque)
_CACHED = type(lru_cache(len))
_FARTHEST = 3  # objects away from a module. A cache's layers are at 2; a trainer holds everything.


def copy_on(device: torch.device, model: Module) -> Module:
    """A copy on `device`, made without first copying the tensors where they are.

    DDP's wrappers are left out, since a copy of one would talk to the other ranks.
    """
    if any(compat.local_shard(weight) is not weight for weight in model.parameters()):
        raise ValueError(f"{type(model).__name__} is already sharded; size it before sharding it")
    own = {id(one) for one in (*model.modules(), *model.parameters(), *model.buffers())}
    held = _held_by(model, own)
    copies: Copies = {id(one): _moved(one, device) for one in held if isinstance(one, Tensor)}
    functions = [one for one in held if isinstance(one, FunctionType) and _reaches(one, own, set())]
    copies |= {id(function): _blank_twin(function) for function in functions}
    try:
        for module in reversed(list(model.modules())):
            if isinstance(module, DistributedDataParallel):
                copies[id(module)] = copy.deepcopy(module.module, copies)
        twin = copy.deepcopy(model, copies)
        for function in functions:
            _fill(copies[id(function)], function, own, copies)
        for attributes in map(vars, twin.modules()):  # deepcopy shares a method's code, and a cache
            attributes |= {
                name: _rebound(one, own, copies)
                for name, one in attributes.items()
                if callable(one)
            }
    except Exception as error:  # an attribute's own `__getattr__` may raise anything
        if is_our_fault(error):
            raise
        raise TypeError(
            f"{type(model).__name__} cannot be copied ({type(error).__name__}: {error}); give a"
            " factory that builds it"
        ) from error
    for module in twin.modules():
        if script_attributes(module):
            _move_scripted(module, device)
    return twin


def _move_scripted(module: Module, device: torch.device) -> None:
    """TorchScript copies its own tensors, where they are."""
    for name, weight in list(module.named_parameters(recurse=False)):
        set_script_attribute(module, name, Parameter(_moved(weight, device), weight.requires_grad))
    for name, buffer in list(module.named_buffers(recurse=False)):
        set_script_attribute(module, name, _moved(buffer, device))


def _moved(tensor: Any, device: torch.device) -> Tensor:
    if is_lazy(tensor):
        kind: Any = type(tensor)
        return kind(tensor.requires_grad, device, tensor.dtype)
    if device.type == "meta" and type(tensor) is Parameter:  # whose values a copy would keep
        return Parameter(torch.empty_like(tensor, device=device), tensor.requires_grad)
    data = tensor.detach().to(device, copy=True)
    return Parameter(data, tensor.requires_grad) if isinstance(tensor, Parameter) else data


def _held_by(model: Module, own: set[int]) -> list[object]:
    """All that its attributes lead to, such as a tensor in a list or a hook in a table."""
    found: dict[int, object] = {}
    pending: deque[tuple[object, int]] = deque([(model, 0)])
    while pending:
        value, distance = pending.popleft()
        if id(value) in found or isinstance(value, type | ModuleType):
            continue
        found[id(value)] = value
        distance = 0 if isinstance(value, Module) else distance
        if isinstance(value, FunctionType):
            pending += [(one, distance) for one in _members(value) if _reaches(one, own, set())]
        elif members := _members(value):
            pending += [(one, distance) for one in members]
        elif distance < _FARTHEST and not isinstance(value, Tensor):
            pending += [(one, distance + 1) for one in getattr(value, "__dict__", {}).values()]
    return list(found.values())


def _members(value: object) -> list[object]:
    """Those of a container, or what a callable is bound to."""
    if isinstance(value, FunctionType):
        cells = (one for cell in value.__closure__ or () for one in _contents(cell))
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        named = (one for one in _globals_of(value).values() if _is_followed(one, value))
        return [*cells, *defaults, *named]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) is weakref.ref:
        return [value()]
    if isinstance(value, dict):
        return list(dict.values(value))
    return list(value) if isinstance(value, _CONTAINERS) else []


def _is_followed(named: object, function: FunctionType) -> bool:
    """Among a function's globals, a library's functions would lead through the whole library."""
    is_foreign = isinstance(named, FunctionType) and named.__globals__ is not function.__globals__
    return not is_foreign


def _contents(cell: CellType) -> list[object]:
    with suppress(ValueError):  # it is empty
        return [cell.cell_contents]
    return []


def _globals_of(function: FunctionType) -> dict[str, object]:
    names = _names_in(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _names_in(code: CodeType) -> Iterable[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def _reaches(value: object, own: set[int], seen: set[int], distance: int = 0) -> bool:
    """Whether it is a part of the model, or a callable, container or object that holds one."""
    if id(value) in own or id(value) in seen:
        return id(value) in own
    seen.add(id(value))
    if members := _members(value):
        return any(_reaches(one, own, seen, distance) for one in members)
    attributes = _attributes(value).values() if distance < _FARTHEST else ()
    return any(_reaches(one, own, seen, distance + 1) for one in attributes)


def _attributes(value: object) -> dict[str, object]:
    """Those of an ordinary object."""
    is_other = isinstance(value, type | ModuleType | FunctionType | Module | Tensor)
    return {} if is_other or not type(value).__dictoffset__ else vars(value)


def _blank_twin(function: FunctionType) -> FunctionType:
    """Its variables are filled in once the model is copied, since each may hold the other."""
    cells = tuple(CellType() for _ in function.__closure__ or ())
    twin = FunctionType(
        function.__code__, dict(function.__globals__), function.__name__, None, cells
    )
    vars(twin).update(vars(function))
    return twin


def _fill(twin: FunctionType, function: FunctionType, own: set[int], copies: Copies) -> None:
    rebound = partial(_rebound, own=own, copies=copies)
    for new, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        for value in _contents(old):
            new.cell_contents = rebound(value)
    twin.__globals__.update({name: rebound(one) for name, one in _globals_of(function).items()})
    twin.__defaults__ = function.__defaults__ and tuple(map(rebound, function.__defaults__))
    twin.__kwdefaults__ = {
        key: rebound(one) for key, one in (function.__kwdefaults__ or {}).items()
    }


def _rebound(value: Any, own: set[int], copies: Copies) -> Any:
    """What stands for it in the copy. An object shares whatever does not lead to the model."""
    if not _reaches(value, own, set()):
        return value
    if isinstance(value, MethodType):
        return MethodType(*(_rebound(one, own, copies) for one in (value.__func__, value.__self__)))
    if type(value) is weakref.ref:
        return weakref.ref(_rebound(value(), own, copies))
    if id(value) in copies or _members(value) or not _attributes(value):
        return copy.deepcopy(value, copies)
    if isinstance(value, _CACHED):
        wrapped = _rebound(value.__wrapped__, own, copies)
        return copies.setdefault(id(value), lru_cache(**value.cache_parameters())(wrapped))
    twin = copies[id(value)] = copy.copy(value)
    if twin is not value:
        vars(twin).update({key: _rebound(one, own, copies) for key, one in vars(value).items()})
    return twin
