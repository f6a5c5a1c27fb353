"""The ranks of a collective, however its operator is given the group."""

import pytest
import torch
import torch.distributed as dist
from helpers import run
from torch.distributed import _functional_collectives as functional
from torch.testing._internal.distributed.fake_pg import FakeStore


@pytest.fixture
def pair():
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield dist.new_group([0, 1])
    dist.destroy_process_group()


def test_calls_in_groups_of_different_sizes_stay_apart(pair):
    x = torch.ones(4)

    def reduce():
        dist.all_reduce(x), dist.all_reduce(x, group=pair)
        functional.wait_tensor(functional.all_reduce(x, "sum", pair))

    work = [each for row in run(reduce) for each in row.work if each.op == "c10d::all_reduce"]
    assert {each.group_size: each.calls for each in work} == {8: 1, 2: 2}
