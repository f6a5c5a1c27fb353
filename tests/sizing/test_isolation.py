"""What a sizing takes on, and that it and its caller leave no mark on each other."""

import functools
import os
import subprocess
import sys
import threading
import typing
import warnings
import weakref

import pytest
import torch
from helpers import Custom, needs_torchscript
from ranks import on_ranks
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import patchprof
from patchprof.sizing.errors import is_our_fault


@pytest.mark.parametrize("place", ["closure", "global"])
def test_a_wrapped_forward_does_not_lead_back_to_the_original(place):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    forward = model.forward
    in_a_script = eval("lambda x: forward(x)", {"forward": forward})
    model.forward = in_a_script if place == "global" else lambda x: forward(x)
    p = patchprof.size(model, inputs="2x4", train=True, device="cpu", repeat=1)
    assert p.macs("0", phase="forward") == 2 * 4 * 4
    assert model[0].weight.grad is None and not model[1].num_batches_tracked


class Helper:
    def __init__(self, forward):
        self.forward, self.lock = forward, threading.Lock()


def test_nor_does_one_that_an_object_or_a_cache_holds():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    helper = Helper(model.forward)
    model.scale = functools.lru_cache(lambda rows: rows * model[1].eps)
    model.forward = lambda x: helper.forward(x) * model.scale(len(x))
    p = patchprof.size(model, inputs="2x4", train=True, device="cpu", repeat=1)
    assert p.macs("0", phase="forward") == 2 * 4 * 4
    assert model[0].weight.grad is None and not model.scale.cache_info().currsize


def test_nor_does_a_weak_reference():
    model = Custom(lambda m, x: m.inner()(x), layer=nn.Linear(8, 8))
    model.inner = weakref.ref(model.layer)
    p = patchprof.size(model, inputs="2x8", train=True, device="cpu", repeat=1)
    assert p.macs("layer") == 2 * 2 * 8 * 8 and model.layer.weight.grad is None


TABLE = torch.ones(2, 8)


def filled(model, x):
    rows = torch.zeros(2, 8)
    rows[:] = x
    return rows @ model.w


@pytest.mark.parametrize(
    "forward, runs_for_real",
    [
        (lambda m, x: (x + TABLE) @ m.w, False),
        (lambda m, x: torch.cat([x[:1], torch.ones(1, 8)]) @ m.w, False),
        (lambda m, x: torch.from_numpy(x.numpy()) @ m.w, True),
        (filled, True),
    ],
)
def test_a_model_that_was_written_for_the_cpu(forward, runs_for_real):
    p = patchprof.size(Custom(forward), inputs="2x8")
    assert p.macs() == 2 * 8 * 8 and ("ran on the CPU" in str(p.notes)) == runs_for_real


def on_cuda():
    def forward(model, x):
        return (x.cuda() + torch.ones(8, device="cuda:0")) @ model.w.to("cuda")

    return Custom(forward).cuda()


def test_a_model_that_was_written_for_cuda():
    p = patchprof.size(f"{__name__}:on_cuda", inputs="2x8")
    assert p.macs() == 2 * 8 * 8 and "ran on the CPU" not in str(p.notes)


@pytest.mark.parametrize(
    "precision, own, dtype",
    [
        (None, {}, torch.float16),
        (None, dict(dtype=torch.bfloat16), torch.bfloat16),
        ("bf16-mixed", {}, torch.bfloat16),
        ("bf16-mixed", dict(enabled=False), torch.float32),
    ],
)
def test_a_models_own_autocast_on_cuda(precision, own, dtype):
    def forward(model, x):
        with torch.autocast("cuda", **own):
            found.append((x @ model.w).dtype)

    found = []
    patchprof.size(Custom(forward), inputs="2x8", precision=precision)
    assert found == [dtype]


def test_heads_that_cannot_share_their_keys():
    attend = torch.nn.functional.scaled_dot_product_attention
    model = Custom(lambda m, x: attend(x, x[:, :3], x[:, :3], enable_gqa=True))
    with pytest.raises(ValueError, match="heads"):
        patchprof.size(model, inputs="1x4x2x8")


def test_a_sparse_tensor_needs_its_values():
    model = Custom(lambda m, x: m.edges @ x)
    model.register_buffer("edges", torch.eye(4).to_sparse())
    p = patchprof.size(model, inputs="4x8")
    assert p.macs() == 4 * 8 and "sparse tensor, so it ran on the CPU" in str(p.notes)
    with pytest.raises(RuntimeError, match="sparse tensor"):
        table = nn.Embedding(10**7, 128, sparse=True, device="meta")
        patchprof.size(table, inputs="4x8:int64", train=True, optimizer="sgd")


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_a_scripted_module():
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    assert patchprof.size(model, inputs="2x8", train=True).macs() == 2 * 2 * 8 * 8
    assert not any(one.is_meta or one.grad is not None for one in model.parameters())


class Dotted(dict):
    __getattr__ = dict.__getitem__


def dotted():
    return Custom(lambda m, x: x @ m.w, config=Dotted(width=8))


def test_a_config_of_the_models_own_is_not_asked_for_a_librarys_settings():
    assert patchprof.size(f"{__name__}:dotted", inputs="2x8", train=True).macs("") == 2 * 2 * 8 * 8
    with pytest.raises(TypeError, match="cannot be copied.*give a factory"):
        patchprof.size(dotted(), inputs="2x8")


@pytest.mark.parametrize("forward", [lambda m, x: m.missing, lambda m, x: m.settings.missing])
def test_a_failed_look_up_in_the_model_is_its_fault(forward, monkeypatch):
    model = lambda: Custom(forward, settings=Dotted())  # noqa: E731
    monkeypatch.setitem(globals(), "looks_up", model)
    with pytest.raises(ValueError, match="Custom failed.*missing"):
        patchprof.size(f"{__name__}:looks_up", inputs="2x8")


def test_weight_norm_and_a_tensor_in_a_list():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.tables = nn.utils.weight_norm(nn.Linear(4, 4)), [torch.ones(4, 8)]

        def forward(self, x):
            return self.layer(x) @ self.tables[0]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = Cached()
    assert patchprof.size(model, inputs="2x4").macs() == 2 * 4 * (4 + 8)
    assert not model.tables[0].is_meta


def test_given_tensors_keep_their_type_without_weights():
    assert patchprof.size(nn.ReLU(), inputs=torch.ones(8).half()).bytes_moved() == 2 * 8 * 2


def test_the_callers_modes_change_nothing():
    def figures():
        p = patchprof.size(nn.Linear(8, 8), inputs="4x8", train=True)
        return p.macs(), p.bytes_moved(), p.peak_bytes

    plain = figures()
    with torch.autocast("cpu"), torch.inference_mode():
        assert figures() == plain


def test_threads_leave_torch_as_it_was():
    state, original, found = torch.get_rng_state(), torch.autocast.__init__, []
    size = lambda: found.append(patchprof.size(nn.ReLU(), inputs="1x4").flops())  # noqa: E731
    threads = [threading.Thread(target=size) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(found) == 4 and torch.autocast.__init__ is original
    assert torch.equal(torch.get_rng_state(), state)


def size_on_one_rank(rank, size, folder):
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
    macs = patchprof.size(model, inputs="2x8", train=True).macs() if rank == 0 else 0
    total = torch.tensor(macs)
    torch.distributed.all_reduce(total)
    model(torch.ones(2, 8)).sum().backward()
    return int(total)


def test_one_rank_may_size_a_ddp_model(tmp_path):
    assert on_ranks(size_on_one_rank, 2, tmp_path) == [2 * 2 * 8 * 8] * 2


FORKING = """
import os, torch, patchprof
patchprof.size(torch.nn.Linear(8, 8), inputs="2x8", train=True, gpus=2, shard="fsdp")
torch.ones(1, requires_grad=True).sum().backward()
if not os.fork():
    torch.ones(1, requires_grad=True).sum().backward()
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(torch.cuda.is_available() or not hasattr(os, "fork"), reason="cannot fork")
def test_a_forked_child_runs_backward_after_a_sharded_sizing():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)


class Flex(nn.Linear):
    def __init__(self, tokens):
        super().__init__(32, 96, bias=False)
        self.mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, tokens, tokens, "cpu")

    def forward(self, x):
        parts = super().forward(x).view(1, -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
        return flex_attention(*parts, block_mask=self.mask)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train", [False, True])
def test_flex_attention_holds_no_scores(train):
    tokens = 1024
    p = patchprof.size(Flex(tokens), inputs=(1, tokens, 32), train=train)
    projection, a_pair = tokens * 32 * 96 * (1 + train), 2 * (16 + 16) * (3 if train else 1)
    assert p.macs() == projection + a_pair * tokens**2
    assert p.macs(skip_masked=True) == projection + a_pair * tokens * (tokens + 1) // 2
    assert p.peak_bytes < 4 * tokens**2


class Reads(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y @ y.T if y[0, 0].item() != 0 else y


def test_a_run_for_values_is_announced(caplog):
    p = patchprof.size(Reads(4, 4), inputs="8x4")
    assert p.macs() == 8 * 4 * 4 + 8 * 4 * 8 and "will run on the CPU" in caplog.text


def test_a_model_with_no_data_is_never_run_for_real():
    with pytest.raises(RuntimeError, match="calls item"):
        patchprof.size(Reads(4, 4, device="meta"), inputs="8x4")
    with pytest.raises(ValueError, match="weights on the meta device"):
        patchprof.size(Reads(4, 4, device="meta"), inputs="8x4", device="cpu")


@pytest.mark.parametrize("shape", [(2**20, 4), (2**30, 4)])
def test_a_run_for_values_is_bounded(shape):
    with pytest.raises(RuntimeError, match="a real run would take more than"):
        patchprof.size(Reads(4, 4), inputs=shape)


@pytest.mark.parametrize(
    "options", [dict(seq=10**9), dict(batch=10**9), dict(inputs="100000x100000:int64")]
)
def test_limits(options):
    with pytest.raises(ValueError, match="limit"):
        patchprof.size(nn.Embedding(4, 4), **options)


def test_a_plan_cannot_run_what_needs_values():
    with pytest.raises(ValueError, match="calls item") as caught:
        patchprof.plan(Reads(4, 4, device="meta"), inputs="8x4", hardware="H100", gpus=2)
    assert "device=" not in str(caught.value)


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_plan_runs_a_small_model_for_its_values(gpus):
    assert patchprof.plan(Reads(4, 4), inputs="8x4", hardware="H100", gpus=gpus).rows()[0]["fits"]


def test_a_plan_needs_no_batch_of_one():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    assert patchprof.plan(model, inputs="2x8", hardware="H100").rows()[0]["batch"] > 1


def test_a_plan_with_no_line_gives_its_cause_once():
    with pytest.raises(ValueError, match="no trainable parameters") as caught:
        patchprof.plan(nn.Linear(8, 8).requires_grad_(False), inputs="2x8", hardware="H100", gpus=2)
    assert str(caught.value).count("trainable") == 1 and "checkpoint" not in str(caught.value)


def test_a_failed_look_up_in_our_code_is_our_fault():
    with pytest.raises(AttributeError) as caught:
        eval("model.named_modulez", {"__name__": "patchprof.sizing", "model": nn.ReLU()})
    assert is_our_fault(caught.value)


def test_the_type_hints_are_those_of_the_options():
    assert typing.get_type_hints(patchprof.size)["batch"] == int | None
    assert "hardware" in typing.get_type_hints(patchprof.plan)
