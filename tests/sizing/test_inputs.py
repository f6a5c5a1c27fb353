"""Inputs that are given as tensors, made up from shapes, or found from a config."""

import json

import pytest
import torch
from helpers import SQUARE, square
from torch import nn

import patchprof

pytestmark = pytest.mark.filterwarnings("ignore")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = square()

    def forward(self, x, keep=None, scale=1):
        return self.layer(x if keep is None else x[keep]) * scale


def test_real_arguments_in_any_form():
    x = torch.ones(3, 8)
    for inputs in (x, (x, None, 2), {"x": x, "scale": 2}, {"x": "3x8"}):
        assert patchprof.size(Scaled(), inputs=inputs).macs() == SQUARE
    assert patchprof.size(Scaled(), inputs=x, batch=6, dtype="bf16").macs() == 2 * SQUARE


def test_the_values_of_real_arguments_are_read():
    inputs = torch.ones(3, 8), torch.tensor([True, False, False])
    assert patchprof.size(Scaled(), inputs=inputs, device="meta").macs() == SQUARE // 3


class Graph(nn.Module):
    """Drops loops, as graph convolutions do, and sends a message along each other edge."""

    def __init__(self):
        super().__init__()
        self.node, self.message = square(), square()

    def forward(self, x, edges):
        edges = edges[:, edges[0] != edges[1]]
        return x.index_add(0, edges[1], self.message(self.node(x)[edges[0]]))


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_made_up_edges_are_a_graph_and_the_report_says_so(device):
    p = patchprof.size(Graph(), inputs=["10x8", "2x40:int64"], device=device)
    assert p.macs("message") == 40 * 64
    assert "made up" in str(p)


def test_made_up_ids_are_in_range_and_need_no_note():
    model = nn.Sequential(nn.Embedding(5, 8), square())
    assert "made up" not in str(patchprof.size(model, inputs="1x300:int64"))
    assert patchprof.size(model, inputs="1x300:int64", device="cpu").macs() == 300 * 64


@pytest.mark.parametrize("name", ["lraspp_mobilenet_v3_large", "r3d_18"])
def test_torchvision_at_its_published_size(name):
    weights = pytest.importorskip("torchvision.models").get_model_weights(name).DEFAULT
    assert round(patchprof.size(f"torchvision:{name}").macs() / 1e9, 3) == weights.meta["_ops"]


@pytest.fixture
def size(tmp_path):
    def sized(settings, **options):
        pytest.importorskip("transformers" if "model_type" in settings else "diffusers")
        (tmp_path / "config.json").write_text(json.dumps(settings))
        p = patchprof.size(f"hf:{tmp_path}", **options)
        assert not p.uncounted
        return p

    return sized


LAYERS = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
TEXT = LAYERS | dict(vocab_size=128, num_key_value_heads=4, head_dim=8, pad_token_id=0)
VISION = LAYERS | dict(image_size=56, patch_size=14)
ROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1]))
QWEN_VISION = dict(depth=1, embed_dim=32, hidden_size=32, num_heads=2)
PROMPTED = {
    "llava": dict(text_config=TEXT, vision_config=VISION, image_token_id=99),
    "gemma3": dict(
        text_config=TEXT, vision_config=VISION, image_token_id=99, mm_tokens_per_image=4
    ),
    "qwen2_vl": dict(text_config=TEXT | ROPE, vision_config=QWEN_VISION, image_token_id=99),
}


@pytest.mark.parametrize(
    "model_type, image, places",
    [("llava", None, 16), ("gemma3", "448x448", 4), ("qwen2_vl", "112x224", 4 * 8)],
)
def test_an_image_in_a_prompt(size, model_type, image, places):
    settings = PROMPTED[model_type] | {"model_type": model_type}
    p = size(settings, image=image, seq=10, batch=2)
    assert p.macs("lm_head") == 2 * (10 + places) * 32 * 128
    assert "not included" not in str(p)
    assert p.macs() == size(settings, image=image, seq=10, batch=2, device="cpu", repeat=1).macs()


def test_a_prompt_of_text_alone_says_what_it_leaves_out(size):
    p = size(PROMPTED["llava"] | {"model_type": "llava"}, image="none", seq=10)
    assert p.macs("lm_head") == 10 * 32 * 128
    assert "vision tower's work is not included" in str(p)


def test_a_text_model_takes_no_image(size):
    with pytest.raises(ValueError, match="takes no image"):
        size(TEXT | {"model_type": "llama"}, image=224)


def test_a_guessed_size_is_called_a_guess(size):
    settings = dict(model_type="resnet", depths=[1], hidden_sizes=[8], embedding_size=8)
    guessed, given = size(settings), size(settings, image="448x224")
    assert "guess" in str(guessed) and "guess" not in str(given)
    assert given.macs() == 2 * guessed.macs() - 8 * 2  # the classifier's cost stays


def test_a_sound_in_a_prompt(size):
    """A second is 100 frames, which the tower halves twice."""
    audio = dict(d_model=32, encoder_layers=1, encoder_attention_heads=4, encoder_ffn_dim=48)
    settings = dict(model_type="qwen2_audio", text_config=TEXT, audio_config=audio)
    p = size(settings | {"audio_token_id": 99}, seq=10)
    assert p.macs("lm_head") == (10 + 25) * 32 * 128


def test_a_time_series(size):
    settings = dict(model_type="patchtst", context_length=64, patch_length=8, patch_stride=8)
    p = size(settings | dict(num_input_channels=3, d_model=16, num_hidden_layers=1))
    assert p.macs("encoder.embedder") == 3 * 8 * 8 * 16


def test_a_diffusion_transformer_matches_its_paper(size):
    """Peebles and Xie give 118.6 G for DiT-XL/2 at 256 pixels."""
    p = size(dict(_class_name="DiTTransformer2DModel", sample_size=32, out_channels=8))
    assert p.macs() == pytest.approx(118.6e9, rel=0.001)


def test_flux_packs_its_latents(size):
    settings = dict(_class_name="FluxTransformer2DModel", num_layers=1, num_single_layers=1)
    p = size(settings | {"guidance_embeds": True}, image="512x256", seq=20, batch=2)
    assert p.macs("x_embedder") == 2 * (32 * 16) * 64 * 3072
    assert p.macs("context_embedder") == 2 * 20 * 4096 * 3072


def test_a_pipelines_folder_with_sdxls_added_conditions(tmp_path):
    pytest.importorskip("diffusers")
    settings = dict(_class_name="UNet2DConditionModel", sample_size=16, block_out_channels=[32])
    settings |= dict(down_block_types=["CrossAttnDownBlock2D"], up_block_types=["UpBlock2D"])
    settings |= dict(addition_embed_type="text_time", addition_time_embed_dim=8)
    (tmp_path / "unet").mkdir()
    settings["projection_class_embeddings_input_dim"] = 80
    (tmp_path / "unet" / "config.json").write_text(json.dumps(settings))
    p = patchprof.size(f"hf:{tmp_path}")
    assert p.macs("add_embedding") == (80 + 128) * 128
    assert p.macs("conv_in") == 16 * 16 * 4 * 9 * 32
