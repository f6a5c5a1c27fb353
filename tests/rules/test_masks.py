"""The pairs that attention's masks hide, against masks that are written out and summed."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import by_fallback, run
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from patchprof.rules import masks
from patchprof.rules.lookup import builtin_rule

BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 4, 6, 10, 8
A_PAIR = 2 * WIDTH
KEEP = torch.rand(BATCH, 1, QUERIES, KEYS, generator=torch.Generator().manual_seed(0)) > 0.4
KEEP[..., 0] = True


def inputs(queries=QUERIES, keys=KEYS, **options):
    return [
        torch.randn(BATCH, HEADS, n, WIDTH, **{"requires_grad": True, **options})
        for n in (queries, keys, keys)
    ]


def kept_macs(mask):
    return A_PAIR * int(mask.expand(BATCH, HEADS, *mask.shape[-2:]).sum())


def bias(keep, value, dtype=torch.float32):
    return torch.randn(keep.shape).masked_fill(~keep, value).to(dtype)


def test_every_band_of_every_small_grid():
    sides = (None, 0, 2, 9)
    for q, k, *options in itertools.product(range(6), range(6), sides, sides, (False, True)):
        left, right, ends_align = options
        offsets = [j - i - (k - q) * ends_align for i in range(q) for j in range(k)]
        hidden = sum(
            (left is not None and d < -left) or (right is not None and d > right) for d in offsets
        )
        band = masks.Band(*options)
        assert masks.outside_band(q, k, band) == hidden
        assert masks.outside_band(torch.tensor(q), torch.tensor(k), band) == hidden


EVERY = torch.ones(QUERIES, KEYS, dtype=torch.bool)
MASKS = {
    "none": ({}, EVERY),
    "causal": ({"is_causal": True}, EVERY.tril()),
    "boolean": ({"attn_mask": KEEP}, KEEP),
    "expanded": ({"attn_mask": KEEP.expand(-1, HEADS, -1, -1)}, KEEP),
    "padding": ({"attn_mask": KEEP[:, :, :1]}, KEEP[:, :, :1] & EVERY),
    "window": ({"attn_mask": EVERY.tril().triu(-2)}, EVERY.tril().triu(-2)),
    "infinite": ({"attn_mask": bias(KEEP, -torch.inf)}, KEEP),
    "lowest": ({"attn_mask": bias(KEEP, torch.finfo().min)}, KEEP),
    "ten thousand": ({"attn_mask": bias(KEEP, -1e4)}, KEEP),
    "mere bias": ({"attn_mask": bias(KEEP, -20.0)}, EVERY),
}


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
@pytest.mark.parametrize("name", MASKS)
def test_forward_and_backward(name, backend):
    options, keep = MASKS[name]
    with sdpa_kernel(backend):
        p = run(lambda: F.scaled_dot_product_attention(*inputs(), **options).sum().backward())
    kept = [p.macs(phase=phase, skip_masked=True) for phase in ("forward", "backward")]
    assert kept == [kept_macs(keep), 2 * kept_macs(keep)]
    assert p.macs() == 3 * kept_macs(EVERY)
    assert p.flops() - p.flops(skip_masked=True) == 2 * (p.macs() - sum(kept))


def test_a_mask_with_causality_read_in_parts(monkeypatch):
    monkeypatch.setattr(masks, "_PAIRS_AT_ONCE", 50)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    p = by_fallback(kernel, *inputs(), is_causal=True, attn_mask=bias(KEEP, -torch.inf))
    assert p.macs(skip_masked=True) == kept_macs(KEEP.tril())


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_with_dropout_masks_only_attention(use_reentrant):
    def block(q, k, v):
        q = torch.bmm(q.flatten(0, 1), torch.ones(BATCH * HEADS, WIDTH, WIDTH)).view(q.shape)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True).tanh()

    p = run(lambda: checkpoint(block, *inputs(), use_reentrant=use_reentrant).sum().backward())
    assert p.macs() - p.macs(skip_masked=True) == 4 * kept_macs(~EVERY.tril())


@pytest.mark.parametrize(
    "kernel, options, diagonal",
    [
        ("flash", (0.0, True), KEYS - QUERIES),
        ("efficient", (None, True, 0.0, True), 0),
        ("cudnn", (None, True, 0.0, True), 0),
    ],
)
def test_causal_kernels_of_a_gpu_and_their_alignment(kernel, options, diagonal):
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    given = inputs(device="meta", dtype=torch.half)
    p = run(lambda: operator(*given, *options)[0].sum().backward())
    assert p.macs(skip_masked=True) == 3 * kept_macs(EVERY.tril(diagonal))


def test_a_mask_without_values_counts_whole_and_says_so():
    given = inputs(device="meta", requires_grad=False)
    p = run(lambda: F.scaled_dot_product_attention(*given, KEEP.to("meta")))
    with pytest.warns(RuntimeWarning, match="could not be read"):
        assert p.macs(skip_masked=True) == p.macs()


@pytest.mark.parametrize("whole_layer", [False, True])
def test_the_fast_paths_of_torchs_layers(whole_layer):
    layer = nn.TransformerEncoderLayer(HEADS * WIDTH, HEADS, 16, batch_first=True).eval()
    x, hide = torch.ones(BATCH, KEYS, HEADS * WIDTH), torch.ones(KEYS, KEYS).bool().triu(1)
    with torch.no_grad():
        p = run(layer, x, hide) if whole_layer else run(layer.self_attn, x, x, x, attn_mask=hide)
    assert p.macs() - p.macs(skip_masked=True) == kept_macs(hide)


DOCUMENTS = torch.arange(40) // 13
MASK_MODS = {
    "causal": lambda b, h, q, k: q >= k,
    "window by head": lambda b, h, q, k: (q >= k) & (q - k < 20 + 3 * h + b),
    "documents": lambda b, h, q, k: DOCUMENTS[q] == DOCUMENTS[k],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MASK_MODS)
def test_flex_attention(name):
    mask_mod, copies = MASK_MODS[name], (BATCH, HEADS) if "head" in name else (None, None)
    blocks = create_block_mask(mask_mod, *copies, 40, 40, device="cpu", BLOCK_SIZE=16)
    keep = mask_mod(*torch.meshgrid(*map(torch.arange, (BATCH, HEADS, 40, 40)), indexing="ij"))
    p = run(flex_attention, *inputs(40, 40, requires_grad=False), block_mask=blocks)
    assert p.macs(skip_masked=True) == kept_macs(keep) < p.macs()


def test_flex_attentions_backward_with_blocks_and_no_function():
    """No CPU runs that operator, so its rule is given the arguments."""
    counts, columns = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[0, 1], [0, 1]]]]).int()
    blocks = BlockMask.from_kv_blocks(counts, columns, BLOCK_SIZE=4).as_tuple()
    q, k, v = inputs(8, 8)
    args = (q, k, v, q, None, q, None, None, None, blocks, 1.0, {}, (), ())
    details = builtin_rule("higher_order::flex_attention_backward").details.apply(None, args, {})
    assert details.masked_macs == 2 * BATCH * HEADS * 4 * 4 * A_PAIR
