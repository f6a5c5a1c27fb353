"""A seeded sample of torch's operator database. ``benchmarks/operators.py`` runs all of it."""

import random

import pytest
from opinfo import check_operator, float_operators


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_crashes_changes_or_goes_uncounted(backward):
    chosen = random.Random(backward).sample(float_operators(), 100)
    outcomes = {op.full_name: check_operator(op, backward, limit=3) for op in chosen}
    assert sum(outcome.samples for outcome in outcomes.values()) > 200
    assert {name: o.faults for name, o in outcomes.items() if o.faults} == {}
    assert sum(bool(outcome.uncounted) for outcome in outcomes.values()) <= 2
