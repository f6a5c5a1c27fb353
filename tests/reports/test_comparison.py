import samples
import torch
from helpers import run
from torch import nn

import patchprof


def profile_of(**layers):
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return run(model, torch.ones(8))


def test_what_was_added_removed_and_changed_largest_first():
    old = profile_of(a=nn.Linear(8, 8), act=nn.ReLU(), b=nn.Linear(8, 2))
    new = profile_of(a=nn.Linear(8, 8), b=nn.Linear(8, 4), c=nn.Sequential(nn.Linear(4, 50)))
    comparison = patchprof.compare(old, new)
    assert [(c.name, c.status, c.delta.flops) for c in comparison.modules] == [
        ("c", "added", 2 * 200),
        ("b", "changed", 2 * 16),
        ("act", "removed", -8),
    ]
    operators = [(c.name, c.status, c.delta.macs) for c in comparison.operators]
    assert operators == [("linear", "changed", 216), ("relu", "removed", 0)]


def test_equal_profiles():
    path = samples.SAVED / "version-1.json"
    assert "No module or operator differs" in str(patchprof.compare(path, samples.saved()))


def test_names_stay_text_and_short_totals_are_flagged(tmp_path):
    comparison = patchprof.compare(samples.saved(), samples.hostile())
    for suffix in (".txt", ".md", ".html"):
        comparison.save(path := tmp_path / f"diff{suffix}")
        text = path.read_text()
        assert "totals are short" in text and "\x1b" not in text
        assert suffix == ".txt" or "<script>hacked" not in text


def test_changes_are_rolled_up_by_parent():
    def stage(depth):
        return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(depth)))

    def stages(*depths):
        return profile_of(**{f"stage{n}": stage(depth) for n, depth in enumerate(depths)})

    report = patchprof.compare(stages(1, 1, 1), stages(2, 4, 1)).report()
    lines = report.partition("(with children)")[2].partition("\n\n")[0].splitlines()[2:]
    assert [line.split()[:5:4] for line in lines] == [["stage1", "+384"], ["stage0", "+128"]]
