"""Published models, against figures that were worked out elsewhere."""

import pytest
import torch
from helpers import run

import patchprof

models = pytest.importorskip("torchvision.models")
transformers = pytest.importorskip("transformers")


def image_model(name):
    return models.get_model(name).eval(), torch.zeros(1, 3, 224, 224)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize(
    "name, macs",
    [("resnet50", 4_089_184_256), ("vit_b_16", 17_563_828_224), ("swin_t", 4_490_566_656)],
)
def test_image_models(name, macs, context):
    with context():
        assert run(*image_model(name)).macs() == macs


@pytest.mark.parametrize(
    "name",
    [
        *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "mobilenet_v3_small"),
        *("regnet_y_400mf", "resnext50_32x4d", "shufflenet_v2_x1_0", "vgg16", "r3d_18"),
    ],
)
def test_torchvisions_published_figures(name):
    published, p = (
        models.get_model_weights(name).DEFAULT.meta,
        patchprof.size(f"torchvision:{name}"),
    )
    assert (round(p.macs() / 1e9, 3), p.params()) == (published["_ops"], published["num_params"])
    assert not p.uncounted


def test_bert():
    model = transformers.BertModel(transformers.BertConfig()).eval()
    assert run(model, torch.ones(1, 128, dtype=torch.long)).macs() == 11_174_215_680


def test_a_training_step_of_resnet18():
    model, x = image_model("resnet18")
    p = run(lambda: model.train()(x).sum().backward())
    assert (p.macs(phase="forward"), p.macs(phase="backward")) == (1_814_073_344, 3_510_132_736)
    assert p.macs("conv1", phase="backward") == 118_013_952


def test_lora_pays_for_no_frozen_weights_gradient():
    peft = pytest.importorskip("peft")
    from architectures import config

    model = transformers.AutoModelForCausalLM.from_config(config("llama"))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    ids = torch.ones(1, 8, dtype=torch.long)
    p = run(lambda: model(ids, labels=ids).loss.backward())
    frozen, adapter = 8 * 32 * 32, 8 * 32 * 2
    first, second = (f"base_model.model.model.layers.{n}.self_attn.q_proj" for n in (0, 1))
    assert p.macs(first, phase="backward") == 3 * adapter  # nothing before it trains
    assert p.macs(second, phase="backward") == frozen + 4 * adapter
    assert p.params(trainable=True) == 2 * 2 * 32 * 2
