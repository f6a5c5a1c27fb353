"""Splitting a model's layers over ranks by its own plan, with torch's tensor-parallel styles."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from ... import compat
from ...compat import distributed
from ...results.records import LEFT_WHOLE_NOTE, Note
from ...rules.tensors import tensors_in
from ..errors import ImpossibleError
from ..structure import COLUMNS, GATHERED, ROWS, SCATTERED, Structure, is_within

_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    COLUMNS: ColwiseParallel,
    ROWS: RowwiseParallel,
    GATHERED: partial(ColwiseParallel, output_layouts=Replicate()),
    SCATTERED: partial(RowwiseParallel, input_layouts=Replicate()),
}
_SUMMED = ("moe_tp_experts", "all_reduce")  # each rank gives a part of the module's output
_MOST_LEFT_WHOLE = 0.2  # of a rank's weights, before the report says so


def split(structure: Structure, mesh: DeviceMesh, with_experts: bool) -> list[Note]:
    """Returns notes for the report. Without `with_experts`, another axis splits those."""
    structure.check_tensor_parallel(mesh.size())
    model, modules, styles = structure.model, structure.modules, structure.styles
    holders = _holders(model)
    for name, style in structure.tensor_plan.items():
        if not with_experts and is_within(name, structure.experts):
            continue
        if name in styles and name not in modules:
            owner, _, own_name = name.rpartition(".")
            _split_weight(modules[owner], own_name, style, mesh)
        elif name in styles:
            _split_layer(modules[name], _STYLES[styles[name]], mesh)
        elif style in _SUMMED:
            _sum_outputs(modules[name], mesh)
        elif style == "replicated_with_grad_allreduce":
            for weight in modules[name].parameters():
                if weight.requires_grad:
                    weight.register_hook(partial(distributed.all_reduce, group=mesh.get_group()))
    for (first, first_name), *others in holders:  # splitting makes new weights, which are untied
        for module, name in others:
            if isinstance(getattr(first, first_name), DTensor):
                setattr(module, name, getattr(first, first_name))
    return _notes(model) if with_experts else []


def _holders(model: nn.Module) -> list[list[tuple[nn.Module, str]]]:
    """For each weight, the modules that hold it, and by what name."""
    found: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            found.setdefault(id(weight), []).append((module, name))
    return list(found.values())


def _split_layer(layer: Any, style: Callable[[], ParallelStyle], mesh: DeviceMesh) -> None:
    if hasattr(layer, "base_layer"):  # of an adapter's two halves, the one beside the split
        halves = layer.lora_B if isinstance(style(), ColwiseParallel) else layer.lora_A
        for part in (layer.base_layer, *halves.values()):
            _split_layer(part, style, mesh)
        return
    if not isinstance(layer, nn.Linear | nn.Embedding):
        raise ImpossibleError(f"torch cannot split a {type(layer).__name__}, so tp must be 1")
    was_trainable = {name: weight.requires_grad for name, weight in layer.named_parameters()}
    parallelize_module(layer, mesh, style())
    for name, weight in layer.named_parameters():
        weight.requires_grad_(was_trainable[name])


def _split_weight(module: nn.Module, name: str, style: str, mesh: DeviceMesh) -> None:
    """A bare weight, such as the experts' stack. Its module's code runs on this rank's part."""
    weight = getattr(module, name)
    is_bias = weight.dim() == 1 or name.endswith("bias")
    if is_bias and "rowwise" in style and name.endswith("bias"):
        return
    is_last = is_bias or ("rowwise" in style) != getattr(module, "is_transposed", False)
    spread = distribute_tensor(weight.detach(), mesh, [Shard(weight.dim() - (1 if is_last else 2))])
    setattr(module, name, nn.Parameter(spread, weight.requires_grad))

    def use_local(module: nn.Module, args: object) -> None:
        vars(module)[name] = compat.parameters(module)[name].to_local()

    def restore(module: nn.Module, args: object, output: object) -> None:
        vars(module).pop(name, None)

    module.register_forward_pre_hook(use_local)
    module.register_forward_hook(restore, always_call=True)


def _sum_outputs(module: nn.Module, mesh: DeviceMesh) -> None:
    def sum_gradient(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        whole = DTensor.from_local(args[0], mesh, [Replicate()])
        return whole.to_local(grad_placements=[Partial()]), *args[1:]

    def sum_output(module: nn.Module, args: object, output: Tensor) -> Tensor:
        return DTensor.from_local(output, mesh, [Partial()]).full_tensor()

    module.register_forward_pre_hook(sum_gradient)
    module.register_forward_hook(sum_output)


def _notes(model: nn.Module) -> list[Note]:
    held = {name: compat.local_shard(weight) for name, weight in model.named_parameters()}
    whole = {
        name: weight.numel()
        for name, weight in model.named_parameters()
        if not isinstance(weight, DTensor)
    }
    share = sum(whole.values()) / sum(map(Tensor.numel, tensors_in(held)))
    if share <= _MOST_LEFT_WHOLE:
        return []
    text = (
        f"the model's tensor-parallel plan leaves {share:.0%} of a GPU's parameters whole, such as"
        f" {max(whole, key=whole.__getitem__)}"
    )
    return [Note(LEFT_WHOLE_NOTE, text)]
