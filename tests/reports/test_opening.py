from hypothesis import given
from hypothesis import strategies as st
from synthetic import linear, profile_of, row

from patchprof.reports.selection import Selection

TREES = st.recursive(
    st.tuples(st.integers(0, 3), st.just([])),
    lambda trees: st.tuples(st.integers(0, 1), st.lists(trees, min_size=1, max_size=8)),
    max_leaves=50,
)


def rows_of(tree, name="", depth=0):
    macs, children = tree
    yield row(name, 0.0, linear(macs))._replace(depth=depth)
    for number, child in enumerate(children):
        yield from rows_of(child, f"{name}.{number}".lstrip("."), depth + 1)


@given(TREES, st.integers(2, 20), st.booleans())
def test_the_lines_fit_their_room_and_an_open_parent_is_the_sum_of_its_lines(tree, room, fold):
    p = profile_of(*rows_of(tree), timed=False)
    lines = Selection(fold=fold).lines(p, room)
    assert len(lines) <= room and lines[0]["macs"] == p.macs()
    below = {}
    for line in reversed(lines):
        if line["depth"] + 1 in below:
            assert line["macs"] == line["own_macs"] + below.pop(line["depth"] + 1)
        below[line["depth"]] = below.get(line["depth"], 0) + line["macs"]
