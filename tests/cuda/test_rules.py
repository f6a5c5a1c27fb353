"""The kernels that only a GPU runs: their counts, their masks, and that pricing never waits."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from helpers import run
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import patchprof

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]
BATCH, HEADS, TOKENS, WIDTH = 2, 4, 256, 64
A_PAIR = HEADS * 2 * WIDTH
BACKENDS = ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]


def tensor(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype).requires_grad_(dtype.is_floating_point)


def heads_first():
    return [tensor(BATCH, HEADS, TOKENS, WIDTH) for _ in "qkv"]


def needs_hopper():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")


@contextlib.contextmanager
def no_waiting():
    try:
        torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def training(function, *args, **kwargs):
    """A rule that waited for the device would raise, and so fail the strict profile."""

    def step():
        out = function(*args, **kwargs)
        out.backward(torch.ones_like(out))

    step()
    with patchprof.profile(strict=True) as p, no_waiting():
        step()
    assert not any(work.unread_masks for row in p for work in row.work)
    return p


def check(p, dense, kept):
    found = [p.macs(phase=x, skip_masked=s) for s in (False, True) for x in ("forward", "backward")]
    assert found == [dense, 2 * dense, kept, 2 * kept]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mask", ["none", "causal", "window"])
def test_each_attention_backend(backend, mask):
    if (backend, mask) == ("FLASH_ATTENTION", "window"):
        pytest.skip("that kernel takes no mask")
    if backend == "CUDNN_ATTENTION":
        needs_hopper()
    every = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device="cuda")
    keep = {"none": every, "causal": every.tril(), "window": every.tril().triu(-31)}[mask]
    options = {"attn_mask": keep} if mask == "window" else {"is_causal": mask == "causal"}
    with sdpa_kernel(getattr(SDPBackend, backend)):
        # Looked up inside the profile: the math backend's mask shows only to the patch.
        p = training(lambda *qkv: F.scaled_dot_product_attention(*qkv, **options), *heads_first())
    check(p, BATCH * TOKENS**2 * A_PAIR, BATCH * int(keep.sum()) * A_PAIR)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_a_causal_mask_that_is_aligned_at_its_end(backend):
    (_, k, v), q = heads_first(), tensor(BATCH, HEADS, 64, WIDTH)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        p = training(F.scaled_dot_product_attention, q, k, v, causal_lower_right(64, TOKENS))
    check(p, BATCH * 64 * TOKENS * A_PAIR, BATCH * (64 * TOKENS - 64 * 63 // 2) * A_PAIR)


def test_packed_sequences_with_a_window():
    starts = torch.tensor([0, 100, 256], dtype=torch.int32, device="cuda")

    def attend(*qkv):
        window = dict(window_size_left=9, window_size_right=0)
        kernel = torch.ops.aten._flash_attention_forward
        return kernel(*qkv, starts, starts, 156, 156, 0.0, True, False, **window)[0]

    p = training(attend, *(tensor(256, HEADS, WIDTH) for _ in "qkv"))
    check(p, (100**2 + 156**2) * A_PAIR, (10 * 256 - 2 * 45) * A_PAIR)


def test_varlen_attn():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    starts = torch.tensor([0, 100, 256], dtype=torch.int32, device="cuda")
    qkv = [tensor(256, HEADS, WIDTH) for _ in "qkv"]
    p = training(varlen.varlen_attn, *qkv, starts, starts, 156, 156)
    check(p, (100**2 + 156**2) * A_PAIR, (100**2 + 156**2) * A_PAIR)


def test_flex_attention():
    documents = torch.arange(TOKENS, device="cuda") // 100

    def mask_mod(b, h, q, k):
        return (q >= k) & (documents[q] == documents[k])

    blocks = create_block_mask(mask_mod, None, None, TOKENS, TOKENS)
    p = run(lambda: flex_attention(*heads_first(), block_mask=blocks).sum().backward())
    check(p, BATCH * TOKENS**2 * A_PAIR, BATCH * (2 * 5050 + 56 * 57 // 2) * A_PAIR)


def test_grouped_products():
    needs_hopper()
    x, experts = tensor(64, 32), tensor(8, 32, 16)
    offsets = torch.tensor([16, 16, 16, 48, 48, 48, 48, 48], dtype=torch.int32, device="cuda")
    p = training(torch._grouped_mm, x, experts, offsets)
    check(p, 48 * 32 * 16, 48 * 32 * 16)
    others = x.nbytes + 64 * 16 * 2 + offsets.nbytes
    assert p.bytes_moved(phase="forward", op="_grouped_mm") == others + 2 * experts[0].nbytes


def test_accumulating_through_a_mask():
    x, mask = torch.zeros(9, 4, device="cuda"), torch.arange(9, device="cuda") < 5
    assert run(x.index_put_, (mask,), torch.ones((), device="cuda"), True).flops() == 20


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_narrow_products(precision):
    needs_hopper()
    dtype, one = torch.int8 if precision == "int8" else torch.float8_e4m3fn, torch.ones(()).cuda()
    a, b = (tensor(n, 64, dtype=dtype).detach() for n in (32, 48))
    if precision == "int8":
        p = run(torch._int_mm, a, b.T)
    else:
        p = run(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    found = [(work.precision, work.macs) for row in p for work in row.work if work.macs]
    assert found == [(precision, 32 * 64 * 48)]


def test_cudnns_layers_cost_what_the_cpus_do():
    model = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.LSTM(8, 6))
    on_cpu, on_gpu = (
        run(lambda d=d: model.to(d)(torch.randn(3, 4, 8, device=d))[0].sum().backward())
        for d in ("cpu", "cuda")
    )
    assert on_cpu.macs() == on_gpu.macs()
    assert {work.precision for row in on_gpu for work in row.work if work.macs} == {"tf32"}


def test_cudnns_ctc_loss():
    log_probs = torch.randn(20, 2, 8, device="cuda", requires_grad=True).log_softmax(2)
    targets = torch.randint(1, 8, (9,), dtype=torch.int32)
    assert run(F.ctc_loss, log_probs, targets, (20, 20), (4, 5)).flops() >= 4 * 20 * 2 * 11
