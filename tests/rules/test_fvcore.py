"""The "fvcore" convention and activations, against fvcore and against timm's published table."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Custom, run
from torch import nn

import patchprof

LAYERS = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(6, 2, 2)
    ),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False).eval()),
    "layer norm": lambda: nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8, elementwise_affine=False)),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm2d(4, track_running_stats=True).eval(),
    "pools": lambda: nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(3), nn.AvgPool2d(2)),
    "global pool": lambda: nn.AdaptiveAvgPool2d(1),
    "resizing": lambda: nn.Sequential(
        *(nn.Upsample(scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic"))
    ),
    "sampling": lambda: Custom(lambda m, x: F.grid_sample(x, x[..., :2], align_corners=True)),
    "products": lambda: Custom(lambda m, x: F.gelu(F.linear(x, m.w)).softmax(-1) @ x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_has_fvcores_figures(name):
    fvcore = pytest.importorskip("fvcore.nn")
    model, x = LAYERS[name](), torch.randn(2, 4, 8, 8)
    p = run(model, x)
    assert p.flops(convention="fvcore") == fvcore.FlopCountAnalysis(model, x).total() > 0
    assert p.activation_elements() == fvcore.ActivationCountAnalysis(model, x).total()


def test_fused_attention_has_the_figures_of_attention_spelt_out():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), torch.randn(3, 5, 8)
    with torch.no_grad():
        slow, fast = run(layer.train(), x), run(layer.eval(), x)
    assert "_transformer_encoder_layer_fwd" in fast.operators
    for p in (slow, fast):
        assert p.flops(convention="fvcore") == 15 * (4 * 64 + 2 * 5 * 8 + 2 * 128 + 2 * 5 * 8)
        assert p.activation_elements() == 15 * (3 * 8 + 2 * 5 + 8 + 8 + 16 + 8)


@pytest.mark.parametrize(
    "name, gmacs, millions",
    [("resnet50", 4.11, 11.11), ("swin_tiny_patch4_window7_224", 4.51, 17.06)],
)
def test_timms_published_figures(name, gmacs, millions):
    pytest.importorskip("timm")
    p = patchprof.size(f"timm:{name}", inputs="1x3x224x224")
    assert round(p.flops(convention="fvcore") / 1e9, 2) == gmacs
    assert round(p.activation_elements() / 1e6, 2) == millions
