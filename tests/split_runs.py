"""Real steps on two gloo ranks, with torch's own pipelines and sequence parallelism."""

import inspect

import torch
import transformers
from architectures import config
from torch import nn
from torch.distributed import pipelining
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import patchprof

BATCH, SEQ, MICRO_BATCHES, LAYERS = 2, 64, 4, 8
MIXTURE = dict(num_hidden_layers=1)
# Earlier schedules wait only for the last message of a batch, and so hang on gloo.
PIPELINES_RUN = torch.__version__ >= (2, 8)


def real_splits(rank, size, folder):
    """Each profile is saved, since it is the test that knows what to read."""
    found = {"sequence": _sequence_parallel(size), "experts": _expert_parallel(size)}
    if PIPELINES_RUN:
        found |= {"1F1B": _pipeline(rank, size, 1), "interleaved": _pipeline(rank, size, 2)}
    return found


def _cross_entropy(logits, ids):
    return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


class Stage(nn.Module):
    def __init__(self, model, index, count):
        super().__init__()
        inner, each = model.model, LAYERS // count
        self.first = inner.embed_tokens if index == 0 else nn.Identity()
        self.layers, self.rotary = inner.layers[index * each : (index + 1) * each], inner.rotary_emb
        self.last = (
            nn.Sequential(inner.norm, model.lm_head) if index == count - 1 else nn.Identity()
        )

    def forward(self, x):
        x = self.first(x)
        angles = self.rotary(x, torch.arange(SEQ)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return self.last(x)


def _pipeline(rank, size, runs):
    model = transformers.LlamaForCausalLM(config("llama", num_hidden_layers=LAYERS))
    count, cpu = size * runs, torch.device("cpu")
    own = nn.ModuleList(Stage(model, index, count) for index in range(rank, count, size))
    ids, hidden = torch.full((BATCH, SEQ), 3), torch.zeros(BATCH, SEQ, 32, requires_grad=True)
    stages = [
        pipelining.PipelineStage(one, index, count, cpu, **_examples(one, hidden if index else ids))
        for one, index in zip(own, range(rank, count, size), strict=True)
    ]
    kind = pipelining.ScheduleInterleaved1F1B if runs > 1 else pipelining.Schedule1F1B
    schedule = kind(stages if runs > 1 else stages[0], MICRO_BATCHES, _cross_entropy)
    ids = ids.repeat(MICRO_BATCHES, 1)
    given = {"target": ids} if rank else {}
    if "return_outputs" in inspect.signature(schedule.step).parameters:
        given["return_outputs"] = False
    for _ in range(2):
        own.zero_grad(set_to_none=False)
        with patchprof.profile(own, memory=True) as p:
            schedule.step(*[ids][rank:], **given)
    return p


def _examples(stage, example):
    """Without them a stage would send its shapes to the next, which needs no counting."""
    return {"input_args": (example,), "output_args": (stage(example),)}


def _sequence_parallel(size):
    """torchtitan's plan for Llama."""
    model, mesh = transformers.LlamaForCausalLM(config("llama")), init_device_mesh("cpu", (size,))
    split, whole = Shard(1), Replicate()
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=whole, output_layouts=split),
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(
            input_layouts=split, output_layouts=Shard(-1), use_local_output=False
        ),
    }
    for name, _ in model.named_modules():
        if name.endswith("layernorm"):
            plan[name] = SequenceParallel()
        elif name.endswith(("o_proj", "down_proj")):
            plan[name] = RowwiseParallel(output_layouts=split)
        elif name.endswith("_proj"):
            plan[name] = ColwiseParallel()
        elif name.endswith("mlp"):
            plan[name] = PrepareModuleInput(input_layouts=(split,), desired_input_layouts=(whole,))
        elif name.endswith("self_attn"):
            layouts = ({"hidden_states": one} for one in (split, whole))
            names = "input_kwarg_layouts", "desired_input_kwarg_layouts"
            plan[name] = PrepareModuleInput(**dict(zip(names, layouts, strict=True)))
    parallelize_module(model, mesh, plan)
    ids, inner = torch.full((BATCH, SEQ), 3), model.model
    with patchprof.profile(model, memory=True) as p, loss_parallel():
        x = inner.embed_tokens(ids)
        angles = inner.rotary_emb(x, torch.arange(SEQ)[None])
        for layer in inner.layers:
            x = layer(x, position_embeddings=angles)
        _cross_entropy(model.lm_head(inner.norm(x)), ids).backward()
    return p


class DealtExperts(nn.Module):
    """Sends each token to its experts' ranks with torch's all-to-all. Every rank gets as many."""

    def __init__(self, experts, size):
        super().__init__()
        self.mesh = init_device_mesh("cpu", (size,))
        self.gate_up, self.down = (
            nn.Parameter(weight.detach().chunk(size)[0].clone())
            for weight in (experts.gate_up_proj, experts.down_proj)
        )

    def forward(self, tokens, chosen, weights):
        rows = tokens.repeat_interleave(chosen.shape[-1], 0)
        rows = all_to_all_single_autograd(rows, None, None, self.mesh)
        gate, up = (rows.view(len(self.down), -1, rows.shape[-1]) @ self.gate_up.mT).chunk(2, -1)
        rows = ((nn.functional.silu(gate) * up) @ self.down.mT).flatten(0, 1)
        rows = all_to_all_single_autograd(rows, None, None, self.mesh)
        return (rows.view(*chosen.shape, -1) * weights[..., None]).sum(1)


def _expert_parallel(size):
    model = transformers.Qwen3MoeForCausalLM(config("qwen3_moe", **MIXTURE))
    mixture = model.model.layers[0].mlp
    mixture.experts, ids = DealtExperts(mixture.experts, size), torch.full((BATCH, SEQ), 3)
    with patchprof.profile(model) as p:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return p
