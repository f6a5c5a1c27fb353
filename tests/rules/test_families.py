"""The price of each family of operators, by arithmetic."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import by_fallback, counts, run
from torch import nn, ones
from torch.nn.attention.flex_attention import flex_attention

import patchprof
from patchprof.rules.lookup import builtin_rule, operator_name, overloads
from patchprof.rules.registry import RULES

IMAGE = 2 * 4 * 6 * 6
PLACES = torch.tensor([0, 2, 2])
image = lambda: torch.randn(2, 4, 6, 6)  # noqa: E731


def product(macs, more=0):
    return 2 * macs + more, macs


CASES = {
    "addmm": (lambda: torch.addmm(ones(5), ones(3, 4), ones(4, 5)), product(60, 5)),
    "addmm_": (lambda: ones(3, 5).addmm_(mat1=ones(3, 4), mat2=ones(4, 5)), product(60, 15)),
    "addbmm": (lambda: ones(3, 5).addbmm(ones(2, 3, 4), ones(2, 4, 5)), product(120, 15)),
    "baddbmm": (lambda: ones(1).baddbmm(ones(2, 3, 4), ones(2, 4, 5)), product(120, 1)),
    "addmv": (lambda: torch.addmv(ones(3), ones(3, 4), ones(4)), product(12, 3)),
    "tensordot": (lambda: torch.tensordot(ones(3, 4, 5), ones(4, 5, 6)), product(360)),
    "multi_dot": (
        lambda: torch.linalg.multi_dot([ones(9, 2), ones(2, 9), ones(9, 1)]),
        product(36),
    ),
    "outer": (lambda: torch.outer(ones(3), ones(4)), (12, 0)),
    "complex": (lambda: ones(3, 4, dtype=torch.cfloat) @ ones(4, 5).cfloat(), product(60)),
    "int8": (lambda: torch._int_mm(ones(24, 8).char(), ones(8, 8).char()), product(24 * 64)),
    "bilinear": (lambda: F.bilinear(ones(2, 3), ones(2, 4), ones(5, 3, 4)), product(10 * (12 + 3))),
    "implicit": (lambda: torch.einsum("ij,jk", ones(3, 4), ones(4, 5)), product(60)),
    "ellipsis": (lambda: torch.einsum("...j,jk->...k", [ones(2, 3, 4), ones(4, 5)]), product(120)),
    "sublists": (lambda: torch.einsum(ones(3, 4), [0, 1], ones(4, 5), [1, 2], [0, 2]), product(60)),
    "summed first": (
        lambda: torch.einsum("ijl,jk->ik", ones(3, 4, 2), ones(4, 5)),
        product(60, 24),
    ),
    "bias": (lambda: F.conv2d(image(), ones(5, 4, 3, 3), ones(5)), product(160 * 36, 160)),
    "activation": (lambda: F.gelu(image()), (IMAGE, 0)),
    "in place": (lambda: F.relu(image(), inplace=True), (IMAGE, 0)),
    "broadcast": (lambda: 2 - ones(3, 1) * ones(4), (24, 0)),
    "softmax": (lambda: image().softmax(dim=1), (IMAGE, 0)),
    "pooling": (lambda: F.max_pool2d(image(), 2), (IMAGE, 0)),
    "reduction": (lambda: image().sum(axis=1), (IMAGE, 0)),
    "interpolation": (lambda: F.interpolate(image(), scale_factor=2), (4 * IMAGE, 0)),
    "layer norm": (lambda: F.layer_norm(image(), (6,), ones(6)), (5 * IMAGE, 0)),
    "plain norm": (lambda: F.group_norm(image(), 2), (4 * IMAGE, 0)),
    "batch norm": (lambda: nn.BatchNorm2d(4)(image()), (5 * IMAGE, 0)),
    "frozen norm": (lambda: nn.BatchNorm2d(4).eval()(image()), (2 * IMAGE, 0)),
    "running": (lambda: nn.InstanceNorm2d(4, track_running_stats=True).eval()(image()), (IMAGE, 0)),
    "loss": (lambda: F.mse_loss(image(), image()), (3 * IMAGE, 0)),
    "distance": (lambda: torch.cdist(ones(3, 4), ones(5, 4), p=1), (3 * 60, 0)),
    "euclidean": (lambda: torch.cdist(ones(3, 4), ones(5, 4)), product(60, 3 * 15)),
    "many distances": (lambda: torch.cdist(ones(30, 4), ones(2, 5, 4)), product(1200, 3 * 300)),
    "own distances": (lambda: F.pdist(ones(4, 5)), product(30, 3 * 6)),
    "broadcast distance": (lambda: torch.dist(ones(3, 1), ones(4)), (2 * 12, 0)),
    "bag": (lambda: F.embedding_bag(PLACES[None], ones(5, 4), mode="sum"), (12, 0)),
    "weighted bag": (
        lambda: F.embedding_bag(
            PLACES[None], ones(5, 4), mode="sum", per_sample_weights=ones(1, 3)
        ),
        (24, 0),
    ),
    "fft": (lambda: torch.fft.fft(ones(3, 16, dtype=torch.cfloat)), (3 * 5 * 16 * 4, 0)),
    "cholesky": (lambda: torch.linalg.cholesky(torch.eye(6)), (6**3 // 3, 0)),
    "solve": (lambda: torch.linalg.solve(torch.eye(6), ones(6, 2)), (144 + 2 * 2 * 36, 0)),
    "views": (lambda: image().flatten(1).T[1:].contiguous().half(), (0, 0)),
    "dropout": (lambda: F.dropout(image()), (0, 0)),
    "embedding": (lambda: F.embedding(torch.arange(3) * 2 + 1, ones(9, 4)), (0, 0)),
    "empty": (lambda: ones(0, 4) @ ones(4, 5), (0, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_price(name):
    call, expected = CASES[name]
    assert counts(call) == expected
    assert by_fallback(call).macs() == expected[1]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_product_counts_stored_entries_and_a_pruned_one_does_not(layout):
    pruned, dense = torch.eye(6), ones(6, 5)
    sparse = pruned.to_sparse(layout=layout)
    assert run(lambda: (sparse @ dense, torch.sparse.mm(sparse, dense))).macs() == 2 * 6 * 5
    assert run(lambda: pruned @ dense).macs() == 36 * 5


MASK = torch.tensor([True, False, True, True])


@pytest.mark.parametrize(
    "index",
    [
        (PLACES,),
        (PLACES[:, None], PLACES),
        (None, PLACES),
        (MASK,),
        (MASK[:, None] & MASK,),
        (PLACES[:, None], MASK),
        (PLACES, torch.arange(4) == 1),
    ],
)
def test_a_broadcast_value_is_added_at_each_place(index):
    x = torch.zeros(4, 4, 5)
    p = run(torch.ops.aten.index_put_, x, list(index), torch.tensor(1.0), True)
    assert p.flops() == x.sum() > 0


@pytest.mark.parametrize(
    "kernel, options, tensors",
    [
        (torch.optim.AdamW, dict(fused=True), 4 + 3),  # it writes all but the gradient
        (torch.optim.SGD, dict(fused=True, momentum=0.9), 3 + 2),
        (torch.optim.SGD, dict(foreach=True), 2 + 1),
    ],
)
def test_an_optimizer_writes_what_it_changes(kernel, options, tensors):
    weight = nn.Parameter(ones(100, 100))
    weight.grad = ones(100, 100)
    optimizer = kernel([weight], 0.1, **options)
    optimizer.step()
    assert run(optimizer.step).bytes_moved() == pytest.approx(tensors * weight.nbytes, rel=0.01)


@pytest.mark.parametrize("name, others", [("zero_", 0), ("copy_", 1), ("mul_", 1), ("mul", 1)])
def test_a_list_moves_as_much_as_its_tensors_one_by_one(name, others):
    x, *rest = (ones(10, 10) for _ in range(1 + others))
    listed = run(getattr(torch, f"_foreach_{name}"), [x], *([one] for one in rest))
    assert listed.bytes_moved() == run(getattr(x, name), *rest).bytes_moved() > 0


def test_a_bag_reads_its_rows_and_not_its_table():
    p = run(nn.EmbeddingBag(1000, 64), torch.arange(50)[None])
    assert p.bytes_moved() == pytest.approx(4 * 64 * (50 + 1), rel=0.05)


needs_grouped_mm = pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="torch lacks it")


@needs_grouped_mm
@pytest.mark.parametrize("device, used", [("cpu", 2), ("meta", 8)])
def test_only_the_experts_that_get_rows_are_read(device, used):
    x, experts = (ones(s, dtype=torch.bfloat16, device=device) for s in ((8, 16), (32, 16, 16)))
    offsets = torch.tensor([0, 3, 3] + [8] * 29, dtype=torch.int32, device=device)
    p = run(F.grouped_mm, x, experts, offs=offsets)
    assert p.bytes_moved() == 2 * x.nbytes + offsets.nbytes + used * experts[0].nbytes


@needs_grouped_mm
def test_grouped_products_stop_at_the_last_offset():
    x = ones(32, 16, dtype=torch.bfloat16, requires_grad=True)
    experts = ones(3, 16, 8, dtype=torch.bfloat16, requires_grad=True)
    offsets = torch.tensor([8, 8, 24], dtype=torch.int32)

    def step():
        y = F.grouped_mm(x, experts, offs=offsets)
        y.backward(torch.ones_like(y))

    p = run(step)
    assert (p.macs(phase="forward"), p.macs(phase="backward")) == (24 * 128, 2 * 24 * 128)


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_costs_what_the_float_one_does():
    for model in (nn.Linear(8, 6), nn.LSTM(8, 6, 2, bidirectional=True), nn.GRUCell(8, 6)):
        model, x = nn.Sequential(model), torch.randn(3, 8)
        x = x[None] if isinstance(model[0], nn.LSTM) else x
        quantised = torch.ao.quantization.quantize_dynamic(model)
        assert "quantized" in type(quantised[0]).__module__
        assert run(quantised, x).macs() == run(model, x).macs() > 0


@pytest.mark.parametrize("training", [True, False], ids=["slow path", "fast path"])
def test_multi_head_attention(training):
    model, x = nn.MultiheadAttention(8, 2, batch_first=True).train(training), ones(2, 5, 8)
    with torch.no_grad():
        p = run(model, x, x, x)
    assert ("_native_multi_head_attention" in p.operators) != training
    assert p.macs() == 2 * (4 * 5 * 64 + 2 * 25 * 8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_ragged_batch_counts_each_real_length(layout):
    x = torch.nested.nested_tensor([ones(3, 2, 8), ones(5, 2, 8)], layout=layout)
    q, flat = x.transpose(1, 2), torch.nested.nested_tensor([ones(3, 8), ones(5, 8)], layout=layout)
    assert run(nn.Linear(8, 4), flat).macs() == (3 + 5) * 32
    if layout == torch.jagged:
        assert run(F.scaled_dot_product_attention, q, q, q).macs() == (9 + 25) * 2 * 16


@pytest.mark.filterwarnings("ignore")
def test_flex_attention():
    q = torch.randn(1, 2, 16, 8)
    expected = flex_attention(q, q, q, lambda score, *_: score * 2)
    with patchprof.profile(strict=True) as p:
        assert torch.equal(flex_attention(q, q, q, lambda score, *_: score * 2), expected)
    assert p.macs() == 2 * 16 * 16 * (8 + 8)


def test_pricing_reads_no_values():
    """A tensor on the meta device has none to read."""
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    profiles = [
        run(lambda d=d: model.to(d)(*torch.randn(2, 2, 5, 16, device=d)).sum().backward())
        for d in ("cpu", "meta")
    ]
    assert profiles[0].macs() == profiles[1].macs() > 0


def test_no_price_rests_on_the_reduction_tag():
    """torch 2.6 has none."""
    tag, tagged = getattr(torch.Tag, "reduction", None), set()
    if tag is None:
        pytest.skip("torch has no such tag")
    for schema in torch._C._jit_get_all_schemas():
        name = operator_name(schema.name)
        kernels = [op for op in overloads(name) if tag in op.tags and "::" not in name]
        if any(not op.has_kernel_for_dispatch_key("CompositeImplicitAutograd") for op in kernels):
            tagged.add(name)
    assert len(tagged) > 15 and tagged <= RULES.keys()


def test_no_arithmetic_is_called_free():
    for name in ("cumsum", "sort", "logsumexp", "_fft_c2c", "index_add", "erfinv", "linalg_qr"):
        assert builtin_rule(name).price is not None, name


def test_counts_past_the_range_of_a_float_stay_exact():
    n = 2**20 + 1
    big = torch.empty(n, n, device="meta")
    assert run(lambda: big @ big).macs() == n**3 != math.floor(float(n**3))
