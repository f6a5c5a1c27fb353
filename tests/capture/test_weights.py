"""Quantised weights: parameters are the logical count, and bytes are those that are stored."""

import pytest
import torch
from helpers import batch, needs_torchscript, run, square
from torch import nn

import patchprof

pytestmark = pytest.mark.filterwarnings("ignore")


def held(p):
    return sum(p.memory()[:3])


@pytest.fixture
def ao():
    return pytest.importorskip("torch.ao.quantization")


@pytest.mark.parametrize(("dtype", "size"), [(torch.qint8, 64 * 32 + 8), (torch.half, 2 * 64 * 32)])
def test_dynamic_quantization(ao, dtype, size):
    model = ao.quantize_dynamic(nn.Sequential(nn.Linear(64, 32)), dtype=dtype)
    with patchprof.profile(model, memory=True) as p:
        model(torch.ones(2, 64))
    assert (p.params("0"), p.params(trainable=True), held(p)) == (64 * 32 + 32, 0, size + 4 * 32)
    assert p.peak_bytes == held(p) + 4 * 2 * (64 + 32)


def test_recurrent_layers_and_embeddings(ao):
    model = nn.ModuleList([nn.LSTM(8, 16, 2), nn.Embedding(20, 8)])
    plain = [sum(weight.numel() for weight in layer.parameters()) for layer in model]
    configs = {
        nn.LSTM: ao.default_dynamic_qconfig,
        nn.Embedding: ao.float_qparams_weight_only_qconfig,
    }
    with patchprof.profile(ao.quantize_dynamic(model, configs)) as p:
        pass
    assert [p.params("0"), p.params("1")] == plain
    assert sum(p.memory("1")[:3]) == 20 * (8 + 8)


def test_a_static_convolution_with_a_scale_for_each_channel(ao):
    layer = torch.ao.nn.quantized.Conv2d(3, 4, 3)
    scales, zeros = torch.ones(4), torch.zeros(4, dtype=torch.long)
    weight = torch.quantize_per_channel(torch.ones(4, 3, 3, 3), scales, zeros, 0, torch.qint8)
    layer.set_weight_bias(weight, torch.ones(4))
    p = run(layer, torch.quantize_per_tensor(torch.ones(1, 3, 5, 5), 1.0, 0, torch.quint8))
    assert (p.params(), held(p)) == (108 + 4, 108 + 8 * 4 + 4 * 4)


@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_in_4_bits(nested):
    layers = pytest.importorskip("bitsandbytes").nn
    layer = layers.Linear4bit(128, 64, False, torch.float32, nested, "nf4").to("cpu")
    with patchprof.profile(layer) as p:
        pass
    # Two to a byte, a scale for each 64, and a table of 16. Nested scales have a table of 256.
    scales = 128 + 4 + 4 + 4 * 256 if nested else 4 * 128
    assert (p.params(), held(p), p[""].weights[0].shape) == (8192, 4096 + scales + 64, (64, 128))


def test_bitsandbytes_in_8_bits():
    layers = pytest.importorskip("bitsandbytes").nn
    p = run(layers.Linear8bitLt(8, 64, False, has_fp16_weights=False).to("cpu"), batch())
    assert (p.params(), held(p)) == (512, 512 + 4 * 64)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no FP4")
def test_fp4_has_two_values_to_an_element():
    layer = nn.Module()
    layer.weight = nn.Parameter(
        torch.empty(4, 8, dtype=torch.float4_e2m1fn_x2), requires_grad=False
    )
    with patchprof.profile(layer) as p:
        pass
    assert (p.params(), held(p)) == (64, 32)


@needs_torchscript
def test_frozen_torchscript_says_that_its_weights_cannot_be_read():
    frozen = torch.jit.freeze(torch.jit.script(square().eval()))
    assert "frozen TorchScript" in run(frozen, batch()).notes[0]
    assert (
        patchprof.get_model_profile(frozen, (3, 8), print_profile=False, as_string=False)[1] == 192
    )


def test_a_weight_that_is_partitioned_away_counts_whole():
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.empty(0))
    layer.weight.ds_numel = 64
    with patchprof.profile(layer) as p:
        pass
    assert (p.params(), p.params(local=True)) == (64, 0)
