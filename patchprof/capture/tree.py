"""The running sums, and the tree of modules that they hang on."""

import weakref
from collections.abc import Collection, Iterator
from time import perf_counter
from typing import Any

from torch.nn import Module

from ..results.records import FORWARD, MODULE, OPTIMIZER, OUTSIDE, OUTSIDE_NAME, RECOMPUTE, SCOPE
from ..rules.registry import Rule
from . import internals
from .clock import overhead


class Cell:
    """The sums of one operator in one slot."""

    __slots__ = ("rule", "dtype", "calls", "flops", "macs", "bytes", "failed")

    def __init__(self, rule: Rule, dtype: str) -> None:
        self.rule, self.dtype = rule, dtype
        self.calls = self.flops = self.macs = self.bytes = self.failed = 0


class Slot:
    """The sums of one node in one phase. Its clock runs while any thread is at or below it."""

    __slots__ = ("node", "phase", "parent", "firm", "cells", "active", "since", "seconds")

    def __init__(self, node: "Node", phase: str, parent: "Slot | None") -> None:
        self.node, self.phase, self.parent = node, phase, parent
        # Whether all that runs while this slot is on top of a stack belongs to it
        self.firm = phase == OPTIMIZER or (node.in_model and phase in (FORWARD, RECOMPUTE))
        self.cells: dict[str, Cell] = {}
        self.active = 0
        self.since: Any = None
        self.seconds = 0.0


class Node:
    """One place in a tree. A module that is registered twice has two."""

    __slots__ = (
        *("label", "role", "parent", "depth", "in_model", "children", "slots", "calls"),
        *("type", "module", "identity", "places", "weights"),
        *("output_shapes", "activation_bytes", "saved_bytes"),
    )

    def __init__(self, label: str, role: str, parent: "Node | None") -> None:
        self.label, self.role, self.parent = label, role, parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.in_model: bool = role == MODULE or bool(parent and parent.in_model)
        self.children: dict[tuple[str, str], Node] = {}
        self.slots: dict[str, Slot] = {}
        self.calls = self.activation_bytes = self.saved_bytes = 0
        self.type = SCOPE if role == SCOPE else ""
        self.module: Any = _nothing  # a weak reference
        self.identity: Any = None
        self.places: dict[Node, Node] | None = None  # if shared: its place under each ancestor
        self.weights: Any = ()  # as last read, in case the module is dropped
        self.output_shapes: tuple[tuple[int, ...], ...] = ()

    def child(self, label: str, role: str) -> "Node":
        found = self.children.get((label, role))
        return found or self.children.setdefault((label, role), Node(label, role, self))

    def lineage(self) -> Iterator["Node"]:
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def root(self) -> "Node":
        *_, root = self.lineage()
        return root

    def descendants(self) -> Iterator["Node"]:
        """This node and all below it, parents first."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(list(node.children.values()))

    def slot(self, phase: str) -> Slot:
        if phase not in self.slots:
            started, missing, node = perf_counter(), [self], self.parent
            while node and phase not in node.slots:
                missing.append(node)
                node = node.parent
            for node in reversed(missing):
                above = node.parent.slots[phase] if node.parent else None
                node.slots.setdefault(phase, Slot(node, phase, above))
            overhead.seconds += perf_counter() - started + 2 * overhead.unit
        return self.slots[phase]

    def place_under(self, caller: "Node | None") -> "Node":
        """Of a shared module's places, the one nearest to its caller."""
        if self.places and caller:
            for ancestor in caller.lineage():
                if ancestor in self.places:
                    return self.places[ancestor]
        return self


def _nothing() -> None:
    return None


def _inside(module: Module) -> Module | None:
    attribute = internals.WRAPPED_IN.get(type(module).__name__)
    return internals.children(module).get(attribute) if attribute else None


class Forest:
    """The trees of the models that were named, and of those found running beside them."""

    def __init__(self, models: dict[str, Module], ignored: Collection[type]) -> None:
        self.ignored = ignored
        self.index: dict[int, Node] = {}  # by identity: a module's first place
        self.passed_over: dict[int, Node] = {}  # the same, for modules of an ignored type
        # Wrappers such as DistributedDataParallel, by identity. They have no row of their own.
        self.wrappers: dict[int, tuple[Any, Node]] = {}
        self.classes: set[type] = set()
        self.outside = Node(OUTSIDE_NAME, OUTSIDE, None)
        self.scopes: dict[str, Node] = {}
        self.found: list[Node] = []
        self.named = [self._plant(label, model) for label, model in models.items()]

    def find(self, module: Any) -> Node | None:
        if not isinstance(module, Module):
            return None
        try:
            key = id(internals.identity(module))
        except AttributeError:  # still being constructed
            return None
        return self.wrappers[key][1] if key in self.wrappers else self.index.get(key)

    def scope(self, name: str, within: Node) -> Node:
        if within is not self.outside:
            return within.child(name, SCOPE)
        return self.scopes.get(name) or self.scopes.setdefault(name, Node(name, SCOPE, None))

    def adopt(self, model: Module) -> Node | None:
        """Give a tree to a model that nobody named, unless it only wraps parts of one that is."""
        if type(model) in self.ignored or self._only_wraps(model):
            return None
        kind = type(model if _inside(model) is None else _inside(model)).__name__
        # A module that is made anew for each step, such as a loss, keeps one row.
        root = next((r for r in self.found if r.label == kind and r.module() is None), None)
        if root is None:
            self.found.append(root := Node(kind, MODULE, None))
        self._grow(root, model)
        return root

    def graft(self, parent: Module, label: str, module: Module | None) -> None:
        """Follow a module that is added to a tree, or that takes another's place in it."""
        node = self.find(parent)
        if node is None or module is None or node.module() is not parent:
            return
        if not any(above.module() is module for above in node.lineage()):
            self._grow(node.child(label, MODULE), module)

    def refresh(self) -> None:
        """Follow the changes that no hook reports, such as ``ModuleList.insert``."""
        for root in (*self.named, *self.found):
            if (model := root.module()) is not None:
                self._grow(root, model)

    def _plant(self, label: str, model: Module) -> Node:
        root = Node(label, MODULE, None)
        self._grow(root, model)
        return root

    def _grow(self, top: Node, model: Module) -> None:
        pending, is_found = [(top, model)], top.root() in self.found
        while pending:
            node, module = pending.pop()
            while (inner := _inside(module)) is not None:
                self.wrappers[id(internals.identity(module))] = internals.identity(module), node
                module = inner
            if node.module() is not module:
                self._bind(node, module)
            below = []
            for label, child in internals.children(module).items():
                place = node.children.get((label, MODULE))
                if child is None or (is_found and self._is_named(child)):
                    continue  # a named model keeps its own modules
                if (place and place.module() is child) or not self._is_above(child, node):
                    below.append((place or node.child(label, MODULE), child))
            pending += reversed(below)

    def _only_wraps(self, model: Module) -> bool:
        """This runs at each call of a wrapper, so it does not look inside the named parts."""
        pending, seen = [model], set()
        while pending:
            part = pending.pop()
            if part is None or id(part) in seen or self._is_named(part):
                continue
            if internals.parameters(part) or not internals.children(part):
                return False
            seen.add(id(part))
            pending += internals.children(part).values()
        return True

    def _is_named(self, module: Module | None) -> bool:
        node = self.find(module)
        return node is not None and node.root() in self.named

    def _is_above(self, module: Module, node: Node) -> bool:
        """A module may hold its own parent."""
        known = id(internals.identity(module)) in self.index or type(module) in self.ignored
        return known and any(above.module() is module for above in node.lineage())

    def _bind(self, node: Node, module: Module) -> None:
        if self.index.get(id(node.identity)) is node and not node.places:
            del self.index[id(node.identity)]
        node.module, node.identity = weakref.ref(module), internals.identity(module)
        node.type = type(module).__name__
        self.classes.add(type(module))
        if type(module) in self.ignored:
            self.passed_over[id(node.identity)] = node
        elif (first := self.index.setdefault(id(node.identity), node)) is not node:
            self._share(first, node)

    @staticmethod
    def _share(first: Node, other: Node) -> None:
        new = [other] if first.places else [first, other]
        places = first.places = first.places or {}
        for place in new:
            for ancestor in place.lineage():
                if ancestor not in places or place.depth < places[ancestor].depth:
                    places[ancestor] = place
