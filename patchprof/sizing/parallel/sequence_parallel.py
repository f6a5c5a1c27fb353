"""Tensor parallelism as large runs use it: with the sequence split between the split layers.

Attention and the MLP gather their input, and scatter the sum of their outputs. The vocabulary is
split too, so no rank holds all the logits.
"""

from functools import partial

from torch import nn
from torch.distributed import ProcessGroup

from ..errors import ImpossibleError
from ..structure import COLUMNS, GATHERED, SCATTERED, Structure
from . import exchanges
from .exchanges import SEQUENCE, WIDTH, around, keep_share


def split(structure: Structure, group: ProcessGroup) -> None:
    structure.check_sequence_parallel(group.size())
    modules = structure.modules
    gather = partial(exchanges.gather, group=group, dim=SEQUENCE)
    scatter = partial(exchanges.sum_and_scatter, group=group, dim=SEQUENCE)
    for name, style in structure.split_layers.items():
        _split_layer(modules[name], style in (COLUMNS, GATHERED), group.size())
        if style == GATHERED:
            around(modules[name], after=partial(exchanges.gather, group=group, dim=WIDTH))
        elif style == SCATTERED:
            around(modules[name], partial(exchanges.first_share, ranks=group.size(), dim=WIDTH))
    for name in structure.regions:
        around(modules[name], gather, scatter)
    blocks = [
        name
        for name in structure.blocks
        if any(r.startswith(f"{name}.") for r in structure.regions)
    ]
    around(modules[blocks[0]], scatter)  # each rank has looked up the tokens in its own rows
    if structure.head:
        _split_vocabulary([modules[name] for name in structure.tables], group.size())
    else:
        around(modules[blocks[-1]], after=gather)


def _split_layer(layer: nn.Module, by_outputs: bool, ranks: int) -> None:
    if hasattr(layer, "base_layer"):  # of an adapter's two halves, the one beside the split
        halves = layer.get_submodule("lora_B" if by_outputs else "lora_A")
        for part in (layer.get_submodule("base_layer"), *halves.children()):
            _split_layer(part, by_outputs, ranks)
        return
    if not isinstance(layer, nn.Linear):
        raise ImpossibleError(f"a {type(layer).__name__} cannot be split, so tp must be 1")
    keep_share(layer, "weight", ranks, 0 if by_outputs else 1)
    if by_outputs and layer.bias is not None:
        keep_share(layer, "bias", ranks, 0)


def _split_vocabulary(tables: list[nn.Module], ranks: int) -> None:
    shares: dict[int, nn.Parameter] = {}  # so that a tied weight stays tied
    for table, weights in [
        (table, dict(table.named_parameters(recurse=False))) for table in tables
    ]:
        for name, weight in weights.items():
            keep_share(table, name, ranks, 0)
            setattr(table, name, shares.setdefault(id(weight), getattr(table, name)))
        if isinstance(table, nn.Embedding):
            table.padding_idx = None  # its row may be on another rank
