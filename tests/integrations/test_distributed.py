import pytest
from jobs import HIDDEN, LAYER, PARAMS, ROWS, WIDTH, parallel_styles
from ranks import on_ranks

from patchprof.integrations.distributed import gather

STYLES = ["ddp", "fsdp", "tensor"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(parallel_styles, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("style", STYLES)
def test_each_rank_counts_its_half_under_the_models_own_names(ranks, style):
    for rank in ranks:
        assert rank[style]["same"]
        for p in (rank[style]["first"], rank[style]["p"]):
            macs = [p.macs(name, phase=phase) for phase in ("forward", "backward") for name in "02"]
            assert macs == [ROWS * LAYER // 2 * times for times in (1, 1, 1, 2)]
            assert (p.uncounted, p.timed, p.params()) == ({}, True, PARAMS)


@pytest.mark.parametrize(
    "style, local",
    [("ddp", PARAMS), ("fsdp", PARAMS // 2), ("tensor", LAYER + HIDDEN // 2 + WIDTH)],
)
def test_local_parameters(ranks, style, local):
    assert ranks[1][style]["p"].params(local=True) == local


def test_collectives_by_kind(ranks):
    ddp, fsdp, tensor = (ranks[0][style]["p"].collectives for style in STYLES)
    assert ddp["c10d::all_reduce"] == {"calls": 1, "bytes": 4 * PARAMS}
    assert fsdp["c10d::reduce_scatter"] == {"calls": 2, "bytes": 4 * PARAMS}
    # The inner layer is gathered again for backward, and the root is not.
    assert fsdp["c10d::all_gather"] == {"calls": 3, "bytes": 4 * (PARAMS + LAYER + HIDDEN)}
    assert tensor == {"c10d::all_reduce": {"calls": 1, "bytes": 4 * ROWS * WIDTH}}


@pytest.mark.parametrize("style", STYLES)
def test_the_gathered_ranks_add_up_to_one_process(ranks, style):
    merged = ranks[0][style]["merged"]
    assert ranks[1][style]["merged"] is None
    assert (merged.macs(), merged.params()) == (5 * ROWS * LAYER, PARAMS)
    assert ([rank.rank for rank in merged.ranks], merged.imbalance["macs"]) == ([0, 1], 0)
    assert "Ranks: 2" in str(merged) and "Collectives: all_" in str(merged)


def test_a_bad_argument_on_one_rank_hangs_none(ranks):
    assert "rank 1 gave no finished Profile" in ranks[0]["error"]


def test_gather_without_a_process_group(ranks):
    with pytest.raises(RuntimeError, match="patchprof.merge"):
        gather(ranks[0]["ddp"]["p"])
