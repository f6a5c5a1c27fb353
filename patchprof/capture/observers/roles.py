"""Finding the storages whose use is known from what holds them: weights, state, caches, inputs."""

import re
import weakref
from collections.abc import Iterator, Mapping

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ... import compat
from ...results.peak import BUFFERS, GRADIENTS, INPUTS, KV_CACHE, STATE, WEIGHTS
from ...rules.tensors import tensors_in
from .. import weights
from ..storages import storages_of
from ..tree import Forest, Node
from .allocations import OLD, UNKNOWN, Allocations, Storage
from .contents import Contents

# The usual names of a KV cache, as an argument, an output or a buffer
_CACHE = re.compile(
    r"(k|v|kv|key|value)_caches?|cache_[kv]|cache(_params)?|past_key_values?|past_kv|layer_past"
)
_DEEPEST = 7  # levels of containers and objects in a cache


class Roles:
    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._expected: set[int] = set()  # the keys of inputs that no kernel has touched yet

    def see_model(self, root: Node) -> None:
        allocations = self._allocations
        for module, node in _modules([root]):
            held = list(weights.tensors_of(module))
            for name, buffer in _sized(compat.buffers(module)):
                role = KV_CACHE if _CACHE.fullmatch(name) else BUFFERS
                _give(allocations.see(buffer, OLD), role, node)
            _give(allocations.see(_own_caches(module), OLD), KV_CACHE, node)
            for storage in allocations.see(held, OLD):
                storage.is_weight = True
                storage.contents.give(storage.contents.role or WEIGHTS, node)
            _give(allocations.see([gradient_of(one) for one in held], OLD), GRADIENTS, node)
            if packed := weights.packed_bytes(module):
                allocations.devices["cpu"].add_old(Contents(role=WEIGHTS, holder=node), packed)

    def see_gathered(self, module: Module, node: Node | None) -> None:
        """Under FSDP or ZeRO-3, a module that is running holds its gathered weights."""
        for storage in self._allocations.see(_parameters(module), UNKNOWN):
            storage.is_weight = True
            storage.contents.give(WEIGHTS, node)

    def see_gradients(self, forest: Forest) -> None:
        for module, node in _modules(forest.roots()):
            gradients = [gradient_of(weight) for weight in _parameters(module)]
            _give(self._allocations.known(gradients), GRADIENTS, node)

    def see_optimizer(self, optimizer: Optimizer, forest: Forest) -> None:
        """A parameter that no module holds is the optimizer's own copy, if any model is known."""
        self._optimizers.add(optimizer)
        holders, known = forest.holders(), self._allocations.known
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            holder = holders.get(id(weight))
            _give(known(optimizer.state.get(weight)), STATE, holder)
            _give(known(gradient_of(weight)), GRADIENTS, holder)
            _give(known(weight), WEIGHTS if holder or not holders else STATE, holder)

    def see_inputs(self, inputs: object) -> None:
        given = [tensor for tensor in tensors_in(inputs) if tensor.is_leaf]
        _give(self._allocations.known(given), INPUTS)
        self._expected = {compat.storage_key(raw) for one in given for raw in storages_of(one)}

    def see_read(self, storages: list[Storage]) -> None:
        for storage in storages if self._expected else ():
            if storage.key in self._expected and storage.contents.maker is None:
                self._expected.remove(storage.key)
                storage.contents.give(INPUTS)

    def see_caches(self, value: object) -> None:
        """A cache is whole when a call begins, though its layers are read one by one."""
        _give(self._allocations.see(list(_cached(value, False, _DEEPEST)), UNKNOWN), KV_CACHE)

    def close(self, forest: Forest) -> None:
        """A block that raised may have left a backward pass or an optimizer's step half done."""
        self.see_gradients(forest)
        for module, node in _modules(forest.roots()):  # a cache that grows is a new tensor by now
            _give(self._allocations.known(_own_caches(module)), KV_CACHE, node)
        for optimizer in list(self._optimizers):
            self.see_optimizer(optimizer, forest)
        self._optimizers.clear()


def gradient_of(weight: Tensor) -> Tensor | None:
    """Megatron adds gradients up in a buffer of its own, and leaves ``grad`` empty."""
    return getattr(weight, "main_grad", weight.grad) if weight.is_leaf else None


def _give(storages: list[Storage], role: str, holder: Node | None = None) -> None:
    for storage in storages:
        storage.contents.give(role, holder)


def _modules(roots: list[Node]) -> list[tuple[Module, Node]]:
    """Each module once, with its first place."""
    found: dict[int, tuple[Module, Node]] = {}
    for node in (node for root in roots for node in root.descendants()):
        if (module := node.module()) is not None:
            found.setdefault(id(module), (module, node))
    return list(found.values())


def _parameters(module: Module) -> list[Tensor]:
    return [weight for _, weight in _sized(compat.parameters(module))]


def _sized(held: Mapping[str, Tensor | None]) -> list[tuple[str, Tensor]]:
    return [(name, one) for name, one in held.items() if one is not None and not is_lazy(one)]


def _own_caches(module: Module) -> list[Tensor]:
    """Those that are plain attributes."""
    named = [value for name, value in vars(module).items() if _CACHE.fullmatch(name)]
    return list(_cached(named, True, _DEEPEST))


def _cached(value: object, is_cache: bool, depth: int) -> Iterator[Tensor]:
    """The floating tensors under a cache's name, or in an object whose class is called a cache."""
    if isinstance(value, Tensor):
        yield from [value] * (is_cache and value.is_floating_point())
    elif not depth:
        return
    elif isinstance(value, Mapping):
        for key, member in value.items():
            is_named = isinstance(key, str) and _CACHE.fullmatch(key) is not None
            yield from _cached(member, is_cache or is_named, depth - 1)
    elif isinstance(value, tuple | list):
        for member in value:
            yield from _cached(member, is_cache, depth - 1)
    elif (is_cache or type(value).__name__.endswith("Cache")) and not callable(value):
        yield from _cached(getattr(value, "__dict__", {}), True, depth)
