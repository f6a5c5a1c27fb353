"""Other libraries' kernels: the real ones where a CPU runs them, and otherwise stand-ins."""

import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
from helpers import run
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("rows", [1, 3])
def test_bitsandbytes_4_bit(rows):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(128, 64, False, torch.float32, False, "nf4").to("cpu")
    x = torch.ones(rows, 128, requires_grad=True)
    p = run(lambda: layer(x).sum().backward())
    assert (p.macs(phase="forward"), p.macs(phase="backward")) == (rows * 8192, rows * 8192)
    with torch.no_grad():
        moved = run(layer, x).bytes_moved()
    assert moved == pytest.approx(8192 // 2 + 4 * 8192 // 64 + 4 * rows * (128 + 64), rel=0.02)


@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_bitsandbytes_8_bit(threshold):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(128, 64, has_fp16_weights=False, threshold=threshold).to("cpu")
    p = run(layer.eval(), torch.randn(3, 128))
    assert p.macs() == 3 * 8192
    assert {work.precision for work in p[""].work if work.macs} == {"int8"}


def test_bitsandbytes_8_bit_adam():
    bnb = pytest.importorskip("bitsandbytes")
    layer = nn.Linear(128, 64, bias=False)
    layer(torch.ones(128)).sum().backward()
    optimizer = bnb.optim.Adam8bit(layer.parameters())
    optimizer.step()
    assert run(optimizer.step).flops(phase="optimizer") == 7 * 8192


@pytest.mark.parametrize(
    "config",
    ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"],
)
def test_torchao(config):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(128, 64))
    quantization.quantize_(model, getattr(quantization, config)())
    with torch.no_grad():
        assert run(model, torch.randn(32, 128)).macs() == 32 * 8192


def through_an_operator(operator, result, *tensors):
    namespace, name = operator.split("::")
    schema = ", ".join(f"Tensor x{n}" for n in range(len(tensors)))
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        library.define(f"{name}({schema}) -> Tensor")
        library.impl(name, lambda *_: result.clone(), "CompositeExplicitAutograd")
        return run(getattr(getattr(torch.ops, namespace), name), *tensors)


def test_a_product_with_packed_weights_for_a_gpu():
    x, packed = torch.ones(2, 3, 128), torch.ones(2, 64, 64, dtype=torch.int8)
    p = through_an_operator("mslk::bf16i4bf16_rowwise_batched", torch.ones(2, 3, 64), x, packed)
    assert p.macs() == 2 * 3 * 128 * 64


@pytest.mark.parametrize(
    "name, layer",
    [
        ("fused_layer_norm_affine", nn.LayerNorm(8)),
        ("fused_layer_norm", nn.LayerNorm(8, elementwise_affine=False)),
        ("fused_rms_norm_affine", nn.RMSNorm(8)),
        ("fused_rms_norm", nn.RMSNorm(8, elementwise_affine=False)),
    ],
)
def test_apexs_norms_cost_what_torchs_do(name, layer):
    x = torch.ones(3, 8)
    flops = [through_an_operator(f"apex::{name}_{way}", x, x).flops() for way in ("fwd", "bwd")]
    assert flops == [run(layer, x).flops(), 2 * run(layer, x).flops()]


@pytest.mark.parametrize(
    "place, name", [("fused_adam", "FusedAdam"), ("cpu_adam", "DeepSpeedCPUAdam")]
)
def test_deepspeeds_adam_costs_what_torchs_does_and_its_closure_is_counted(place, name):
    """The optimizer is the real one. Its kernel, which takes minutes to compile, does nothing."""
    module, layer = pytest.importorskip(f"deepspeed.ops.adam.{place}"), nn.Linear(8, 8)
    builder = next(key for key in vars(module) if key.endswith("AdamBuilder"))
    with (
        mock.patch.object(module, builder),
        mock.patch.object(module, "get_accelerator", create=True),
    ):
        theirs = getattr(module, name)(layer.parameters(), weight_decay=0.1)
    own = torch.optim.AdamW(layer.parameters(), fused=True)
    p, q = (run(one.step, lambda: layer(torch.ones(8)).sum().backward()) for one in (theirs, own))
    assert p.flops(op=f"{name}.step", phase="optimizer") == q.flops(op="_fused_adamw") == 8 * 72
    assert p.macs() == q.macs() > 0


def test_mambas_scan_has_the_macs_of_its_reference(monkeypatch):
    def reference(u, delta, A, B, C):
        state, outputs = 0, []
        for t in range(u.shape[-1]):
            dt = delta[:, :, t, None]
            state = (dt * A).exp() * state + dt * B[:, None, :, t] * u[:, :, t, None]
            outputs.append(state @ C[:, :, t, None])
        return torch.cat(outputs, -1)

    extension = types.ModuleType("selective_scan_cuda")
    extension.fwd = extension.bwd = lambda u, *rest: [torch.empty_like(u)]
    monkeypatch.setitem(sys.modules, extension.__name__, extension)
    u, A, B = torch.ones(2, 6, 5), torch.ones(6, 4), torch.ones(2, 4, 5)
    expected, p = run(reference, u, u, A, B, B), run(lambda: extension.fwd(u, u, A, B, B)[0] + 0)
    assert (p.macs(), p.flops()) == (expected.macs(), expected.flops() + u.numel())
    assert run(lambda: extension.bwd(u, u, A, B, B)).macs() == 2 * p.macs()


def test_mamba_2_has_the_macs_of_its_four_products(monkeypatch):
    module = types.ModuleType("mamba_ssm.ops.triton.ssd_combined")
    module._mamba_chunk_scan_combined_fwd = lambda x, dt, A, B, C, chunk_size: torch.empty_like(x)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    x, B = torch.ones(2, 12, 6, 5), torch.ones(2, 12, 2, 7)  # 6 heads of 5, and 2 groups of 7

    def products():
        chunks, keys = x.view(2, 3, 4, 2, 3, 5), B.view(2, 3, 4, 2, 7)
        scores = torch.einsum("bclgn,bcsgn->bclsg", keys, keys)
        torch.einsum("bclsg,bcsghp->bclghp", scores, chunks)
        states = torch.einsum("bclgn,bclghp->bcghpn", keys, chunks)
        torch.einsum("bclgn,bcghpn->bclghp", keys, states)

    p = run(lambda: module._mamba_chunk_scan_combined_fwd(x, None, None, B, B, chunk_size=4))
    assert p.macs() == run(products).macs()


def test_the_causal_convolution_has_the_macs_of_torchs():
    x, weight = torch.ones(2, 6, 9), torch.ones(6, 4)
    p = through_an_operator("DaoAILab::_causal_conv1d_fwd_cpp", x, x, weight)
    assert p.macs() == run(torch.conv1d, torch.ones(2, 6, 9 + 3), weight[:, None], groups=6).macs()


@pytest.mark.parametrize("layer", [nn.LSTM(32, 96, 2), nn.GRUCell(32, 96)])
def test_the_traffic_of_a_quantised_recurrent_layer_has_its_weights(layer):
    weights = sum(weight.numel() for weight in layer.parameters() if weight.dim() == 2)
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))
    x = torch.ones(1, 1, 32) if isinstance(layer, nn.LSTM) else torch.ones(1, 32)
    assert weights < run(model, x).bytes_moved() < 1.15 * weights


LIGER = """
import torch, patchprof
import triton.language as tl
from liger_kernel import ops

# The interpreter has no libdevice.
ops.rms_norm.rsqrt = ops.layer_norm.rsqrt = lambda x: tl.rsqrt(x)
ops.geglu.tanh = lambda x: 2 * tl.sigmoid(2 * x) - 1

def flops(function, *args):
    with patchprof.profile(strict=True) as p:
        out = function.apply(*args)
        out = out[0] if isinstance(out, tuple) else out
        out.backward(torch.full_like(out, 2))
    return p.flops(phase="forward"), p.macs()

shapes = (4, 16), 16, (1, 2, 4, 16), (1, 4, 16)
x, w, q, cos = (torch.randn(shape, requires_grad=True) for shape in shapes)
head, target = torch.randn(32, 16, requires_grad=True), torch.arange(4)
assert flops(ops.LigerRMSNormFunction, x * 1, w, 1e-6) == (4 * 64, 0)
assert flops(ops.LigerLayerNormFunction, x * 1, w, w, 1e-6) == (5 * 64, 0)
assert flops(ops.LigerGELUMulFunction, x * 1, x * 1) == (2 * 64, 0)
assert flops(ops.LigerRopeFunction, q * 1, q * 1, cos, cos) == (3 * 2 * 128, 0)
assert flops(ops.LigerCrossEntropyFunction, x * 1, target, None)[0] >= 64
assert flops(ops.LigerFusedLinearCrossEntropyFunction, x * 1, head, target)[1] == 3 * 4 * 16 * 32
"""


def test_liger_under_tritons_interpreter():
    """Triton chooses its interpreter as it is imported, so this needs a process of its own."""
    pytest.importorskip("liger_kernel")
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", LIGER], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
