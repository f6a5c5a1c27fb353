"""Building a model, and setting it up as a request asks."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.nn import Module

from ..api.profiling import check_model
from ..results.records import Note, Shape
from ..results.spelling import spelled
from . import checkpointing, losses, training
from .copying import copy_on
from .errors import ImpossibleError, WeightlessError, blaming, name_of
from .families.factories import family_of
from .families.family import Family, Source
from .meta.values import KnownValues
from .packing import quantize
from .pipeline import run_lengths
from .quantization.schemes import SCHEMES, Scheme
from .request import FSDP, SHORT_NAMES, Request
from .structure import Structure

if TYPE_CHECKING:
    from .parallel.world import Meshes


@dataclass
class Built:
    family: Family
    precision: str
    quantized: str | None
    autocast: torch.dtype | None
    structure: Structure
    meshes: "Meshes | None"
    notes: list[Note]
    whole_shapes: dict[str, Shape]  # of the weights before they were split
    head_gives_loss: bool = False

    @property
    def model(self) -> Module:
        return self.family.model


def build(source: Source, device: torch.device) -> Family:
    with torch.device(device):
        model = source.build()
        check_model(model)
        if device.type != "meta" and any(weight.is_meta for weight in model.parameters()):
            raise WeightlessError(
                f"{type(model).__name__} has weights on the meta device, so it cannot run on"
                f" {device}; give a factory that builds it with no device"
            )
        model = copy_on(device, model) if source.is_shared else model.to(device)
    family = (source.family or family_of)(model)
    family.prepare(device)
    model.eval()
    return family


def set_up(
    family: Family,
    request: Request,
    device: torch.device,
    values: KnownValues | None,
    meshes: "Meshes | None",
) -> Built:
    model, notes = family.model, list[Note]()
    scheme = _scheme(family, request, device, notes)
    saved_dtype = _first_dtype(model)
    dtype = _set_dtype(family, request, scheme is not None)
    if request.lora:
        with torch.device(device):
            notes += training.add_adapters(family, request.lora, request.lora_targets)
    if scheme and scheme.is_bitsandbytes and request.train:
        Module.float(model)  # as peft's prepare_model_for_kbit_training does
    if request.prefill:
        family.fuse_attention()
    structure = Structure(family)
    if request.checkpointing:
        checkpointing.enable(structure, request.checkpointing)
    notes += family.make_steps_alike() if request.train else []
    model.train(request.train)
    precision = request.precision or SHORT_NAMES.get(dtype, str(dtype).removeprefix("torch."))
    shapes = {
        name: tuple(w.shape) for name, w in model.named_parameters(remove_duplicate=False) if meshes
    }
    quantized = scheme.name if scheme else None
    built = Built(family, precision, quantized, request.mixed, structure, meshes, notes, shapes)
    # Each rank packs its own part of a weight, and FSDP then shards what is packed.
    with values.paused() if values else nullcontext():
        if meshes:
            _split(built, request, meshes)
        _choose_loss(built, request)
        if scheme:
            unpacked = torch.float32 if scheme.runs_in_float32 else dtype
            built.notes += quantize(family, scheme, request.mixed or unpacked)
        if meshes and request.engine == FSDP:
            _shard(built, request, meshes)
    is_changed = request.train or request.lora or request.quantize or meshes or dtype != saved_dtype
    built.notes += family.checkpoint_notes(not is_changed)
    return built


def _scheme(
    family: Family, request: Request, device: torch.device, notes: list[Note]
) -> Scheme | None:
    scheme = SCHEMES.get(request.quantize) if request.quantize else family.quantization()
    if scheme and not (scheme.rules and device.type == "meta"):
        what = ", ".join([scheme.name, *scheme.unapplied])
        text = f"quantization_config is not applied ({what}), so the real weights are smaller"
        notes.append(Note("quantization_ignored", text))
        return None
    if scheme and scheme.unapplied:
        text = f"the sizing does not apply the quantisation's {', '.join(scheme.unapplied)}"
        notes.append(Note("quantization_in_part", text))
    if scheme and request.train and not request.lora:
        way_out = "" if request.quantize else f", or unpack them with {spelled('quantize', 'none')}"
        raise ImpossibleError(
            f"quantised ({scheme.name}) weights cannot be trained, so there is nothing to train;"
            f" add adapters with {spelled('lora')}{way_out}"
        )
    return scheme


def _set_dtype(family: Family, request: Request, is_quantized: bool) -> torch.dtype:
    """Mixed precision keeps in float32 the weights that it trains, and no others."""
    model, dtype = family.model, request.given_dtype
    if request.mixed and not (request.lora or is_quantized):
        dtype = torch.float32
    elif request.has_master_copy:
        dtype = request.precision_dtype
    elif is_quantized and not dtype:
        dtype = family.quantized_dtype()
    if dtype:
        Module.to(model, dtype)  # a library's own method may warn of lost accuracy
    dtype = dtype or _first_dtype(model)
    if not request.train:
        family.keep_in_float32(dtype)
    return dtype


def _first_dtype(model: Module) -> torch.dtype:
    floating = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    return next(floating, torch.float32)


def _split(built: Built, request: Request, meshes: "Meshes") -> None:
    # Importing torch's engines takes a second.
    from .parallel import expert_parallel, sequence_parallel, tensor_parallel

    layout, structure = request.layout, built.structure
    if layout.pp > 1:
        run_lengths(len(structure.require_blocks("a pipeline")), layout)  # which may refuse
    with blaming(f"torch cannot split {name_of(built.model)} with {spelled('tp', layout.tp)}"):
        if layout.sequence_parallel:
            sequence_parallel.split(structure, meshes.tensor)
        elif layout.tp > 1:
            built.notes += tensor_parallel.split(structure, meshes.tensor_mesh, layout.ep == 1)
    if layout.ep > 1:
        same_tokens = None if layout.sequence_parallel else meshes.tensor
        expert_parallel.split(structure, meshes.experts, same_tokens)


def _choose_loss(built: Built, request: Request) -> None:
    structure, vocabulary = built.structure, None
    if request.chunked_loss and not structure.head:
        raise ImpossibleError(
            f"{name_of(built.model)} has no language-model head, so its loss cannot be chunked"
        )
    if built.meshes and request.layout.sequence_parallel:
        vocabulary = built.meshes.tensor
    if structure.head and (request.chunked_loss or vocabulary):
        losses.move_into(structure.modules[structure.head], bool(request.chunked_loss), vocabulary)
        built.head_gives_loss = True


def _shard(built: Built, request: Request, meshes: "Meshes") -> None:
    from .parallel import data_parallel

    with blaming(f"FSDP cannot shard {name_of(built.model)}"):
        data_parallel.shard(built.structure, request.layout, request.mixed, meshes)
    built.autocast = None  # FSDP converts the weights as it gathers them
