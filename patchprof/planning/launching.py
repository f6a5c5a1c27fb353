"""The settings that launch a plan's choice.

Their names are those in the sources of torchtitan 0.2.2, Megatron Core 0.16, DeepSpeed 0.20 and
vLLM 0.36.
"""

import json
import shlex
from collections.abc import Iterator, Mapping

from ..results.layout import SHARDINGS
from ..results.rows import Line
from ..sizing.checkpointing import SELECTIVE
from ..sizing.pipeline import run_lengths
from ..sizing.request import FP8, MASTER, Request
from ..sizing.structure import Structure
from .search import Candidate, is_megatrons
from .server import PREFILL_CHUNK, Model

Flags = Mapping[str, object]  # True stands for a flag with no value, and None or False for none
_TORCHTITAN = (
    "Flags for torchtitan 0.2, if it implements this model. Later releases take them in a recipe."
)
_VLLM_TYPES: dict[str | None, str] = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_VLLM_METHODS: dict[str | None, str] = {"fp8": "fp8", "nf4": "bitsandbytes"}


def command(start: str, flags: Flags) -> str:
    given = (
        f"--{name}" if value is True else f"--{name} {shlex.quote(str(value))}"
        for name, value in flags.items()
        if value is not None and value is not False
    )
    return " \\\n  ".join([start, *given])


def for_training(choice: Candidate, seq: int | None, structure: Structure) -> str:
    """DeepSpeed's where ZeRO alone serves, and otherwise those of the trainer that was planned."""
    request, layout = choice.step.request, choice.step.layout
    is_plain = not (layout.splits or layout.shard_group or request.precision == FP8)
    is_titans = layout.shard == "fsdp" and seq and not (request.lora or _is_fp16(request))
    found, remarks = [], list(_for_any_trainer(request))
    if is_megatrons(request):
        start = "# Megatron-LM's flags\ntorchrun ... pretrain_gpt.py"
        found.append(command(start, _megatron(choice, seq, structure)))
        if request.checkpointing == SELECTIVE:
            remarks.append("Megatron's selective checkpointing keeps more than was planned.")
    elif is_titans or not is_plain:
        start = f"# {_TORCHTITAN}\ntorchrun ... -m torchtitan.train"
        found.append(command(start, _torchtitan(choice, seq, structure)))
        remarks += _beyond_torchtitan(request, structure)
    if is_plain:
        found.append(f"# DeepSpeed's config\n{json.dumps(_deepspeed(choice))}")
        remarks += _beyond_deepspeed(request)
    return "\n\n".join(filter(None, [*found, "\n".join(f"# {remark}" for remark in remarks)]))


def _is_fp16(request: Request) -> bool:
    return str(request.precision).startswith("fp16")


def _for_any_trainer(request: Request) -> Iterator[str]:
    """What no setting turns on."""
    if request.chunked_loss:
        yield "Work out the loss in chunks, as Liger's fused linear cross-entropy does."
    if request.lora:
        yield f"Add the adapters with peft's LoraConfig(r={request.lora})."
    if request.optimizer not in ("adamw", "adamw-fused"):
        yield f"The plan is for the optimizer {request.optimizer}, which these settings leave out."


def _beyond_torchtitan(request: Request, structure: Structure) -> Iterator[str]:
    layout = request.layout
    lacking = {
        f"{layout.shard} beside another axis": layout.shard in ("ddp", "zero1"),
        "fp16": _is_fp16(request),
        "peft's adapters": request.lora,
        "FP8 experts with pp or cp": request.precision == FP8
        and structure.experts
        and layout.pp * layout.cp > 1,
    }
    if names := " or ".join(name for name, is_planned in lacking.items() if is_planned):
        yield f"torchtitan does not run {names}, so give this layout to another trainer."


def _beyond_deepspeed(request: Request) -> Iterator[str]:
    if request.checkpointing:
        kind = "selective " * (request.checkpointing == SELECTIVE)
        yield f"With DeepSpeed, turn {kind}checkpointing on in the model's own code."
    if request.precision in ("bf16", "fp16") and not request.lora:
        yield "DeepSpeed adds float32 master weights and state, so it needs more than was planned."


def _megatron(choice: Candidate, seq: int | None, structure: Structure) -> Flags:
    """In its layout of stages, E is the embedding, t a block and L the loss."""
    request, layout = choice.step.request, choice.step.layout
    lengths = run_lengths(len(structure.blocks), layout) if layout.pp > 1 else []
    recomputing = {"granularity": "full", "method": "uniform", "num-layers": 1}
    is_full = request.checkpointing and request.checkpointing != SELECTIVE
    return {
        "tensor-model-parallel-size": layout.splits.get("tp"),
        "sequence-parallel": layout.tp > 1,
        "context-parallel-size": layout.splits.get("cp"),
        "expert-model-parallel-size": layout.splits.get("ep"),
        "expert-tensor-parallel-size": bool(structure.experts) and 1,
        "pipeline-model-parallel-size": layout.splits.get("pp"),
        "pipeline-model-parallel-layout": bool(lengths)
        and f"E{'|'.join(f't*{n}' for n in lengths)}L",
        "use-distributed-optimizer": layout.shard != "ddp",
        "bf16": True,
        "seq-length": seq,
        "micro-batch-size": choice.batch,
        "global-batch-size": choice.samples,
        **{f"recompute-{name}": value for name, value in recomputing.items() if is_full},
    }


def _torchtitan(choice: Candidate, seq: int | None, structure: Structure) -> Flags:
    """Its local batch goes through a pipeline whole, as that many micro-batches."""
    request, layout = choice.step.request, choice.step.layout
    shards = max((layout.shard_group or layout.copies) // layout.cp, 1)
    is_pipeline, stages = layout.pp > 1, layout.pp * layout.virtual_stages
    is_even = is_pipeline and not len(structure.blocks) % stages
    converters = [
        "quantize.linear.float8",
        *["quantize.grouped_mm.float8"] * bool(structure.experts),
    ]
    parallelism = {
        "data_parallel_replicate_degree": layout.dp // shards,
        "data_parallel_shard_degree": shards,
        "fsdp_reshard_after_forward": "never" if layout.shard != "fsdp" and layout.shard else None,
        "tensor_parallel_degree": layout.splits.get("tp"),
        "context_parallel_degree": layout.splits.get("cp"),
        "expert_parallel_degree": layout.splits.get("ep"),
        "pipeline_parallel_degree": layout.splits.get("pp"),
        "pipeline_parallel_schedule": is_pipeline
        and ("Interleaved1F1B" if layout.virtual_stages > 1 else "1F1B"),
        "pipeline_parallel_microbatch_size": is_pipeline and choice.batch,
        "pipeline_parallel_first_stage_less_layers": is_even and 0,
        "pipeline_parallel_last_stage_less_layers": is_even and 0,
        "pipeline_parallel_layers_per_stage": layout.virtual_stages > 2
        and -(-(len(structure.blocks) + 2 * (not is_even)) // stages),
    }
    return {
        **{f"parallelism.{name}": value for name, value in parallelism.items()},
        "training.seq_len": seq,
        "training.local_batch_size": choice.batch * (choice.micro_batches if is_pipeline else 1),
        "training.global_batch_size": choice.samples,
        "training.dtype": request.precision == "bf16" and "bfloat16",
        "training.mixed_precision_param": request.precision == "fp32" and "float32",
        "activation_checkpoint.mode": SELECTIVE
        if request.checkpointing == SELECTIVE
        else "full"
        if request.checkpointing
        else "none",
        "activation_checkpoint.selective_ac_option": request.checkpointing == SELECTIVE and "op",
        "optimizer.implementation": request.optimizer in ("adam", "adamw") and "foreach",
        "model.converters": request.precision == FP8 and ",".join(converters),
        "quantize.grouped_mm.float8.fqns": request.precision == FP8
        and bool(structure.experts)
        and "experts",
        "compile.enable": request.compile,
    }


def _deepspeed(choice: Candidate) -> dict[str, object]:
    request = choice.step.request
    half = (request.precision or "fp32").partition("-")[0]
    config: dict[str, object] = {
        "train_micro_batch_size_per_gpu": choice.batch,
        "gradient_accumulation_steps": choice.micro_batches,
        "zero_optimization": {"stage": SHARDINGS.index(request.layout.shard or "ddp")},
    }
    if half in ("bf16", "fp16"):
        config[half] = {"enabled": True}
    if request.precision == MASTER:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def for_serving(spec: object, model: Model, line: Line, precision: str | None) -> str:
    is_named = isinstance(spec, str) and spec.startswith("hf:")
    name = shlex.quote(str(spec).removeprefix("hf:")) if is_named else "MODEL"
    method, most = model.sampler.request.quantize, line["most_batch"]
    flags = {
        "tensor-parallel-size": line["tp"],
        "enable-expert-parallel": line["ep"] > 1,
        "max-num-seqs": most,
        "max-model-len": model.longest or model.prefill.input.seq,
        "max-num-batched-tokens": max(PREFILL_CHUNK, most),
        "dtype": _VLLM_TYPES.get(precision),
        "quantization": _VLLM_METHODS.get(method),
        "kv-cache-dtype": model.cache_share < 1 and "fp8",
    }
    first = f". Give it a checkpoint that is already in {method}" * (method in ("int8", "mxfp4"))
    if most > line["batch"]:
        first += f". It admits {most:,} requests at once, of which the plan uses {line['batch']:,}"
    remarks = [
        f"\n# vLLM spreads the experts over all {line['tp']} GPUs or none, so it lacks this ep."
        * (1 < line["ep"] < line["tp"]),
        "\n# Add the tokens that a request generates to --max-model-len."
        * (model.longest == model.context),
    ]
    return command(f"# Each replica, with vLLM{first}{''.join(remarks)}\nvllm serve {name}", flags)
