"""Kernels that only a GPU runs. Their arguments are laid out by torch's own schemas."""

import pytest
import torch
from helpers import run
from torch import nn

from patchprof.rules.lookup import builtin_rule, operator_name, overloads
from patchprof.rules.registry import RULES

BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 4, 8, 24, 16
ATTENTION = BATCH * HEADS * QUERIES * KEYS * 2 * WIDTH


def meta(*shape, **options):
    return torch.empty(shape, **{"device": "meta", "dtype": torch.half, **options})


def priced(name, result, **named):
    """The MACs of a call with these arguments, where the schema puts them, and None elsewhere."""
    if not hasattr(torch.ops.aten, name):
        pytest.skip(f"torch has no {name}")
    schema = getattr(torch.ops.aten, name).default._schema
    assert named.keys() & {argument.name for argument in schema.arguments}
    args = tuple(named.get(a.name) for a in schema.arguments if not a.kwarg_only)
    kwargs = {a.name: named[a.name] for a in schema.arguments if a.kwarg_only and a.name in named}
    return builtin_rule(operator_name(name)).apply(result, args, kwargs)[1]


def heads_first(device="meta"):
    shapes = [(BATCH, HEADS, n, WIDTH) for n in (QUERIES, KEYS, KEYS)]
    return [meta(*shape, device=device).normal_().requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    "kernel, options",
    [("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))],
)
def test_fused_attention_on_meta_tensors(kernel, options):
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    p = run(lambda: operator(*heads_first(), *options)[0].sum().backward())
    assert (p.macs(phase="forward"), p.macs(phase="backward")) == (ATTENTION, 2 * ATTENTION)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("direction, times", [("forward", 1), ("backward", 2)])
def test_attention_over_sequences_laid_end_to_end(kernel, direction, times):
    q, k = meta(3 + 5, HEADS, WIDTH), meta(4 + 6, HEADS, WIDTH)
    starts = {"q": torch.tensor([0, 3, 8]), "k": torch.tensor([0, 4, 10])}
    named = {f"{n}_{side}": x for side, x in starts.items() for n in ("cum_seq", "cu_seqlens")}
    macs = priced(f"_{kernel}_attention_{direction}", q, query=q, key=k, value=k, **named)
    assert macs == times * (3 * 4 + 5 * 6) * HEADS * 2 * WIDTH


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_only_the_keys_in_use_count(kernel):
    q, k, used = meta(2, HEADS, WIDTH), meta(64, HEADS, WIDTH), torch.tensor([5, 20])
    starts = {"q": torch.tensor([0, 1, 2]), "k": torch.tensor([0, 32, 64])}
    named = {f"{n}_{side}": x for side, x in starts.items() for n in ("cum_seq", "cu_seqlens")}
    named |= dict(query=q, key=k, value=k, seqused_k=used, seqlen_k=used)
    assert priced(f"_{kernel}_attention_forward", q, **named) == 25 * HEADS * 2 * WIDTH


@pytest.mark.parametrize(
    "name, operands",
    [
        ("_cslt_sparse_mm", dict(compressed_A=meta(64, 72), dense_B=meta(128, 16))),
        ("_sparse_semi_structured_mm", dict(mat1=meta(64, 64), mat2=meta(128, 16))),
        ("_sparse_semi_structured_addmm", dict(input=meta(64), mat1=meta(64, 64))),
        ("_sparse_semi_structured_linear", dict(input=meta(16, 128), weight=meta(64, 64))),
    ],
)
def test_a_two_of_four_matrix_counts_its_stored_half(name, operands):
    assert priced(name, meta(64, 16), **operands) == 64 * 128 * 16 // 2


@pytest.mark.parametrize(
    "name",
    [
        *("cudnn_convolution", "cudnn_convolution_relu", "cudnn_convolution_add_relu"),
        *("miopen_convolution", "_conv_depthwise2d"),
    ],
)
def test_convolutions(name):
    out, named = meta(2, 5, 4, 4), dict(self=meta(2, 3, 6, 6), weight=meta(5, 3, 3, 3))
    assert priced(name, out, **named) == 2 * 5 * 16 * 27


@pytest.mark.parametrize("name", ["cudnn_convolution_transpose", "miopen_convolution_transpose"])
def test_transposed_convolutions(name):
    out, named = meta(2, 5, 8, 8), dict(self=meta(2, 3, 6, 6), weight=meta(3, 5, 3, 3))
    assert priced(name, out, **named) == 2 * 3 * 36 * 45


@pytest.mark.parametrize("mode, layer, gates", [(1, nn.RNN, 1), (2, nn.LSTM, 4), (3, nn.GRU, 3)])
@pytest.mark.parametrize("name", ["_cudnn_rnn", "miopen_rnn"])
def test_recurrent_layers(name, mode, layer, gates):
    weights = list(layer(8, 6, 2, bidirectional=True).parameters())
    named = dict(input=meta(5, 3, 8), weight=weights, hx=meta(4, 3, 6), mode=mode)
    macs = 15 * 2 * gates * 6 * ((8 + 6) + (12 + 6))
    assert priced(name, None, **named) == macs
    assert priced(f"{name}_backward", None, **named, output_mask=[True] * 4) == 2 * macs


def test_a_scaled_product():
    a, b = (meta(32, 16, dtype=torch.float8_e4m3fn) for _ in "ab")
    scale = meta(dtype=torch.float32)
    p = run(lambda: torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16))
    assert p.macs() == 32 * 16 * 32


def test_no_rule_needs_more_arguments_than_its_operator_has():
    checked = 0
    for name, rule in RULES.items():
        if schemas := [operator._schema for operator in overloads(name)]:
            assert len(rule.required) <= max(len(s.arguments) for s in schemas), name
            checked += 1
    assert checked > 600
