"""Prices that follow masks and offsets, which a graph may make by itself."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Compiler, counted_both_ways, figures
from functorch.experimental import control_flow
from helpers import Custom, square
from torch import nn

import patchprof

FIELDS = "macs", "flops", "masked_macs", "unread_masks"
LENGTHS = torch.tensor([6, 2, 5, 3, 1, 4])
A_KEY = 6 * (8 + 8)  # the forward MACs of one key of one sample
needs_grouped_mm = pytest.mark.skipif(
    not hasattr(F, "grouped_mm"), reason="this torch has no grouped matmul on the CPU"
)


def attend(m, x, mask, **options):
    query = m.a(x)[:, None]
    return F.scaled_dot_product_attention(query, query, query, mask, **options)


def padding(lengths):
    return (torch.arange(6) < lengths[:, None])[:, None, None]


def written_in_place(m, x, lengths):
    bias = x.new_zeros(2, 1, 6, 6)
    bias[:, :, :2, 3:] = -torch.inf
    return attend(m, x, bias.masked_fill_(~padding(lengths), -1e9))


BODIES = {
    "made from an input": lambda m, x, lengths: attend(m, x, padding(lengths)),
    "unfused": lambda m, x, lengths: attend(m, x, padding(lengths), dropout_p=0.1),
    "written in place": written_in_place,
}


def lengths_in(step):
    """Each is another slice of one storage."""
    return LENGTHS[4 - 2 * step :][:2]


def both_ways(body, argument=lengths_in, **options):
    def build(compile):
        model = Custom(body, a=square())
        run = compile(model, fullgraph=True, **options)
        return model, lambda step: run(torch.randn(2, 6, 8), argument(step)).sum().backward()

    return counted_both_ways(build)


def masked(p, phase):
    return p.macs(phase=phase) - p.macs(phase=phase, skip_masked=True)


@pytest.mark.parametrize("name", BODIES)
def test_a_mask_that_the_graph_makes_is_read_in_both_passes(name):
    for compiled, eager in both_ways(BODIES[name]):
        assert figures(compiled, FIELDS) == figures(eager, FIELDS)
        assert masked(compiled, "backward") == 2 * masked(compiled, "forward") > 0


def test_a_mask_follows_a_float_that_changes():
    def body(m, x, share):
        return attend(m, x, (torch.arange(6) < 6 * share)[None])

    pairs = both_ways(body, lambda step: (0.2, 0.4, 0.6)[step], dynamic=True)
    assert [masked(compiled, "forward") for compiled, _ in pairs] == [8 * A_KEY, 4 * A_KEY]


def test_calls_that_share_a_backward_pass_keep_their_own_masks():
    torch.compiler.reset()
    model = Custom(BODIES["unfused"], a=square())
    run, x = Compiler()(model), torch.randn(2, 6, 8)
    with patchprof.profile(model, eager=False) as p:
        (run(x, lengths_in(0)) + run(x, lengths_in(1))).sum().backward()
    assert masked(p, "backward") == 2 * (5 + 2 + 1 + 3) * A_KEY


@pytest.mark.parametrize(
    "make", [lambda m, x: torch.rand(6, 6) > 0.3, lambda m, x: (x @ m.w)[:, None, :, :6] > 0]
)
def test_a_mask_from_random_numbers_or_a_matmul_is_said_to_be_unread(make):
    for compiled, _ in both_ways(lambda m, x, lengths: attend(m, x, make(m, x))):
        with pytest.warns(RuntimeWarning, match="masks of 2 attention calls could not be read"):
            assert compiled.macs(skip_masked=True) == compiled.macs()


def test_so_is_one_whose_input_changes_before_the_backward_pass():
    torch.compiler.reset()
    model = Custom(BODIES["made from an input"], a=square())
    with patchprof.profile(model, eager=False) as p:
        loss = Compiler()(model)(torch.randn(2, 6, 8), lengths := torch.tensor([1, 4])).sum()
        lengths += 1
        loss.backward()
    assert figures(p, ["masked_macs", "unread_masks"]) == {
        ("", "forward", "masked_macs"): 7 * A_KEY,
        ("", "backward", "unread_masks"): 1,
    }


def test_an_input_that_the_graph_changes_is_changed_once():
    torch.compiler.reset()
    model = Custom(lambda m, x, lengths: attend(m, x, padding(lengths.add_(1))), a=square())
    with torch.no_grad(), patchprof.profile(model, eager=False) as p:
        Compiler()(model)(torch.randn(2, 6, 8), lengths := torch.tensor([1, 4]))
    assert (lengths.tolist(), masked(p, "forward")) == ([2, 5], 5 * A_KEY)


def grouped(sizes):
    """The profile of a step whose two groups have ``sizes(model, x)`` of 32 rows."""

    def body(m, x):
        return F.grouped_mm(x, m.experts, offs=sizes(m, x).cumsum(0).int())[:8] * 2

    torch.compiler.reset()
    model = Custom(body, experts=nn.Parameter(torch.randn(2, 8, 8))).bfloat16()
    with patchprof.profile(model, eager=False) as p:
        Compiler()(model)(torch.ones(32, 8, dtype=torch.bfloat16)).sum().backward()
    return p.macs(op="_grouped_mm"), "compiled_values" in {note.code for note in p.coded_notes}


@needs_grouped_mm
def test_offsets_that_the_graph_makes_are_read():
    assert grouped(lambda m, x: x[:2].sum(1)) == (2 * 16 * 8 * 8, False)


@needs_grouped_mm
def test_offsets_from_a_router_have_a_note():
    assert grouped(lambda m, x: 8 + 0 * (x @ m.w)[0, :2].long()) == (2 * 32 * 8 * 8, True)


def chosen_rows(m, x):
    return m.a(x[torch.where(x[:, 0] > 0)])


def jagged_rows(m, x):
    return m.a(torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 3]))).values()


def mapped_rows(m, x):
    return control_flow.map(lambda row: m.a(row), x)


@pytest.mark.parametrize(
    ("body", "why"),
    [(chosen_rows, "it calls nonzero"), (jagged_rows, "jagged tensors"), (mapped_rows, "a loop")],
)
def test_a_graph_that_fake_tensors_cannot_stand_for_says_why(body, why):
    torch.compiler.reset()
    model = Custom(body, a=square())
    shapes_vary = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    with shapes_vary, torch.no_grad(), patchprof.profile(model, eager=False) as p:
        Compiler()(model, fullgraph=True)(torch.ones(3, 8))
    (text,) = (note.text for note in p.coded_notes if note.code == "unpriced_graph")
    assert why in text and "Error" not in text and "Exception" not in text
    assert p.macs() == 3 * 8 * 8


def test_no_rule_is_advised_for_work_that_none_can_price():
    torch.compiler.reset()
    x = torch.ones(3)
    run = torch.compile(lambda x: x.sin(), backend=lambda graph, inputs: lambda x: (x,))
    run(x)
    with (
        pytest.raises(patchprof.UncountedError) as raised,
        patchprof.profile(eager=False, strict=True),
    ):
        run(x)
    report = str(raised.value.profile)
    assert "totals are too low" in report and "patchprof.rule" not in report + str(raised.value)
