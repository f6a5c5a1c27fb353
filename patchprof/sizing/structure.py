"""The parts of a model that set-ups treat differently: its blocks, its experts and its head."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

from torch import nn

from ..results.spelling import spelled
from .errors import ImpossibleError, name_of
from .families.family import Family

# How a layer is split, by the names in transformers' tensor-parallel plans
COLUMNS, ROWS, GATHERED, SCATTERED = "columns", "rows", "gathered columns", "scattered rows"
_STYLES = {
    **dict.fromkeys(("colwise", "packed_colwise", "unit_colwise"), COLUMNS),
    **dict.fromkeys(("rowwise", "packed_rowwise", "unit_rowwise"), ROWS),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep", "embedding_colwise"), GATHERED),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), SCATTERED),
}


def is_within(name: str, parents: Iterable[str]) -> bool:
    return any(name == parent or name.startswith(f"{parent}.") for parent in parents)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


class Structure:
    """Each part is given by its dotted name."""

    def __init__(self, family: Family) -> None:
        self.family, self.model = family, family.model
        self.modules = dict(self.model.named_modules())

    @cached_property
    def blocks(self) -> list[str]:
        """The modules that repeat. Bare layers count only if nothing larger does."""
        found = dict(_repeated(self.model, ""))
        composite = [name for name, block in found.items() if next(block.children(), None)]
        return [name for name in composite or found if name in self.modules]

    def require_blocks(self, purpose: str) -> list[str]:
        if not self.blocks:
            raise ImpossibleError(
                f"{name_of(self.model)} has no repeated blocks in a ModuleList or a Sequential,"
                f" which {purpose} needs"
            )
        return self.blocks

    @cached_property
    def experts(self) -> dict[str, int]:
        """The modules that hold their experts' matrices in stacks, and how many each has."""
        return {
            name: len(weight)
            for name, module in self.modules.items()
            if name.rpartition(".")[2] == "experts"
            for weight in module.parameters(recurse=False)
            if weight.dim() == 3
        }

    @cached_property
    def routers(self) -> list[str]:
        return [
            f"{parent_of(experts)}.{name}"
            for experts in self.experts
            for name, _ in self.modules[parent_of(experts)].named_children()
            if name in ("gate", "router")
        ]

    @cached_property
    def head(self) -> str | None:
        """The layer that gives a language model's logits: its library's, or else by its shape."""
        head = self.family.output_head()
        head = self._head_by_shape() if head is None else head
        return next((name for name, module in self.modules.items() if module is head), None)

    def _head_by_shape(self) -> nn.Module | None:
        """The last linear layer, if it has an output for each row of an embedding."""
        modules = self.modules.values()
        *_, last = None, *(module for module in modules if type(module) is nn.Linear)
        tables = [one.weight.shape for one in modules if isinstance(one, nn.Embedding)]
        return last if last is not None and last.weight.shape in tables else None

    @cached_property
    def tables(self) -> list[str]:
        """The embedding of the vocabulary, and the head that gives its logits."""
        weight = getattr(self.modules[self.head], "weight", None) if self.head else None
        if weight is None:
            return []
        return [
            name
            for name, module in self.modules.items()
            if name == self.head
            or (isinstance(module, nn.Embedding) and module.weight.shape == weight.shape)
        ]

    @cached_property
    def tensor_plan(self) -> dict[str, str]:
        """What the model's own plan calls the style of each module and weight that it names."""
        patterns = getattr(self.model, "tp_plan", None) or {}
        names = [*self.modules, *(name for name, _ in self.model.named_parameters())]
        styles = {name: patterns.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)) for name in names}
        return {name: style for name, style in styles.items() if style}

    @cached_property
    def styles(self) -> dict[str, str]:
        """How each of those that the plan splits is split."""
        return {name: _STYLES[one] for name, one in self.tensor_plan.items() if one in _STYLES}

    @cached_property
    def split_layers(self) -> dict[str, str]:
        """Those of `styles` that are layers in a block, outside the experts."""
        return {
            name: style
            for name, style in self.styles.items()
            if name in self.modules
            and is_within(name, self.blocks)
            and not is_within(name, self.experts)
        }

    @cached_property
    def regions(self) -> list[str]:
        """The modules, such as attention, of whose output each rank works out a part."""
        ends = (name for name, style in self.split_layers.items() if style in (ROWS, SCATTERED))
        return list(dict.fromkeys(map(parent_of, ends)))

    @cached_property
    def unsplit(self) -> list[str]:
        """The modules in a region that each rank runs whole, such as latent attention's first.

        Where the plan gathers what it split, the region itself is one of those.
        """
        gathered = {parent_of(n) for n, style in self.split_layers.items() if style == GATHERED}
        layers = (
            name
            for region in self.regions
            for name, child in self.modules[region].named_modules(prefix=region)
            if self.family.is_linear(child) and not is_within(name, self.split_layers)
        )
        return [*gathered, *layers]

    def check_tensor_parallel(self, ranks: int) -> None:
        kind, tp, facts = name_of(self.model), spelled("tp", ranks), self.family.facts()
        if not any(re.search(r"\.\d+\.", name) for name in self.styles):
            raise ImpossibleError(
                f"{kind} has no tensor-parallel plan for its layers, so tp must be 1"
            )
        by_columns = [name for name, style in self.tensor_plan.items() if style == "colwise"]
        splits_heads = any(re.search(r"att(n|ention)", name) for name in by_columns)
        for heads, what in ((facts.heads, "attention"), (facts.kv_heads, "key and value")):
            if splits_heads and heads and heads % ranks:
                raise ImpossibleError(f"{tp} does not divide the {heads} {what} heads of {kind}")
        for name in by_columns:
            if (width := getattr(self.modules.get(name), "out_features", ranks)) % ranks:
                raise ImpossibleError(f"{tp} does not divide the {width} outputs of {name}")

    def check_sequence_parallel(self, ranks: int) -> None:
        self.check_tensor_parallel(ranks)
        outside = (name for name in self.split_layers if not is_within(name, self.regions))
        if not self.regions or set(self.regions) & set(self.blocks) or any(outside):
            raise ImpossibleError(
                f"the split layers of {name_of(self.model)} are not all inside modules such as"
                " attention, so its sequence cannot be split between those"
            )

    def check_fsdp(self) -> None:
        for name, weight in self.model.named_parameters():
            if not weight.dim():
                raise ImpossibleError(
                    f"FSDP cannot shard {name_of(self.model)}: {name} is a scalar"
                )

    def check_expert_parallel(self, ranks: int) -> None:
        kind = name_of(self.model)
        if not self.experts:
            raise ImpossibleError(f"{kind} has no experts in stacked weights, so ep must be 1")
        for count in self.experts.values():
            if count % ranks:
                raise ImpossibleError(
                    f"{spelled('ep', ranks)} does not divide the {count} experts of {kind}"
                )


def _repeated(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    children = {n: one for n, one in module.named_children() if any(True for _ in one.parameters())}
    kinds = Counter(map(type, children.values()))
    for name, child in children.items():
        has_peers = isinstance(module, nn.Sequential | nn.ModuleDict) and kinds[type(child)] > 1
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if (has_peers or isinstance(module, nn.ModuleList)) and not is_list:
            yield prefix + name, child
        else:
            yield from _repeated(child, f"{prefix}{name}.")
