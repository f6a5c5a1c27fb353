import weakref
from dataclasses import replace

import pytest
import torch
from helpers import run, square

import patchprof


def rank(number, rows):
    return replace(run(square(), torch.ones(rows, 8)), rank=number)


def test_work_adds_up_and_parameters_do_not(tmp_path):
    rank(1, 6).save(tmp_path / "1.json")
    merged = patchprof.merge([rank(0, 2), tmp_path / "1.json"])
    assert (merged.macs(""), merged.params(), merged[""].calls) == (8 * 64, 72, 2)
    assert merged.imbalance["macs"] == 6 / 4 - 1
    assert "FLOPs +50.0% (rank 1)" in str(merged)


def test_merges_can_be_merged():
    parts = [rank(n, n + 1) for n in range(4)]
    halves = patchprof.merge(parts[:2]), patchprof.merge(parts[2:])
    assert patchprof.merge(halves) == patchprof.merge(parts)


def test_ranks_may_hold_different_modules_if_they_are_numbered():
    stages = [run(torch.nn.ModuleDict({name: square()})[name], torch.ones(8)) for name in "ab"]
    with patchprof.profile({"last": (layer := square())}) as last:
        layer(torch.ones(8))
    with pytest.raises(ValueError, match="different models.*diff"):
        patchprof.merge([*stages, last])
    merged = patchprof.merge(replace(p, rank=n) for n, p in enumerate([*stages, last]))
    assert (merged.macs(""), merged.macs("last"), merged.params()) == (128, 64, 2 * 72)


def test_no_profile_is_kept():
    alive = []

    def ranks():
        for number in range(6):
            assert sum(ref() is not None for ref in alive) <= 1
            alive.append(weakref.ref(p := rank(number, 1)))
            yield p

    assert patchprof.merge(ranks()).macs() == 6 * 64


def test_bad_input():
    with pytest.raises(ValueError, match="rank 0 is given twice"):
        patchprof.merge([rank(0, 1), rank(0, 1)])
    with pytest.raises(ValueError, match="no profiles"):
        patchprof.merge([])
    with pytest.raises(TypeError, match="a list"):
        patchprof.merge("step.json")
