"""What a sized profile records beyond its counts."""

import math
from dataclasses import replace

from ..api.result import Profile
from ..results.records import Note, Row, Weight
from ..results.setup import Argument, ModelFacts, ModelInput, Setup
from .arguments import are_token_ids
from .building import Built
from .families.family import Family
from .inputs import Input
from .meta.values import KnownValues
from .request import FP8, Request


def input_of(inputs: list[Input], request: Request) -> ModelInput:
    arguments = tuple(Argument(one.name or "", one.shape) for one in inputs if one.shape)
    shapes, batch = dict(arguments), arguments[0].shape[0] if arguments else 1
    ids = shapes.get("input_ids") or shapes.get("decoder_input_ids")
    if not ids and inputs and are_token_ids(inputs[0]):
        ids = inputs[0].shape
    if not ids:
        return ModelInput(arguments, batch)
    tokens = batch * request.micro_batches * (1 if request.decode else ids[-1])
    return ModelInput(arguments, batch, seq=ids[-1], tokens=tokens)


def facts_of(family: Family, values: KnownValues | None) -> ModelFacts:
    """Where no config gives the heads, attention that shared its keys has shown them."""
    facts = family.facts()
    if facts.heads or not (values and values.shared_heads):
        return facts
    heads, kv_heads = values.shared_heads
    return facts._replace(heads=heads, kv_heads=kv_heads)


def setup_of(built: Built, request: Request) -> Setup:
    style = "non-reentrant" if request.checkpointing is True else str(request.checkpointing)
    return Setup(
        task=request.task,
        precision=built.precision,
        quantize=built.quantized,
        optimizer=request.optimizer if request.train else None,
        checkpointing=style if request.checkpointing else None,
        lora=request.lora,
        compile=request.compile,
        accumulation=request.micro_batches,
        chunked_loss=bool(request.chunked_loss),
    )


def with_whole_shapes(profile: Profile, built: Built) -> Profile:
    """A weight of which this rank keeps a plain share has forgotten its whole size."""

    def whole(row: Row, weight: Weight) -> Weight:
        shape = built.whole_shapes.get(f"{row.name}.{weight.name}".removeprefix("."))
        return weight._replace(shape=shape, whole=math.prod(shape)) if shape else weight

    rows = (row._replace(weights=tuple(whole(row, one) for one in row.weights)) for row in profile)
    return replace(profile, modules=tuple(rows))


def assumptions(request: Request) -> list[Note]:
    layout = request.layout
    said = {
        "balanced_experts": layout.ep > 1 and "the router is taken to load every expert equally",
        "fp8_casts": request.precision == FP8
        and "the blocks' linear layers run in FP8; the casts to it are in the time estimate, and"
        " not among the operators",
        "fsdp_in_a_pipeline": layout.pp > 1
        and layout.shard in ("zero2", "fsdp")
        and "in a pipeline, FSDP keeps a stage's weights and gradients whole through an update",
    }
    return [Note(code, text) for code, text in said.items() if text]
