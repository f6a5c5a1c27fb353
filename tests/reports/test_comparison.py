from dataclasses import replace

import samples
import torch
from helpers import run
from torch import nn

import patchprof
from patchprof.results.records import Timing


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
        assert "totals are too low" in text and "\x1b" not in text
        assert suffix == ".txt" or "<script>hacked" not in text


def test_changes_are_rolled_up_by_parent():
    def stage(depth):
        return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(depth)))

    def stages(*depths):
        return profile_of(**{f"stage{n}": stage(depth) for n, depth in enumerate(depths)})

    report = patchprof.compare(stages(1, 1, 1), stages(2, 4, 1)).report()
    lines = report.partition("(with children)")[2].partition("\n\n")[0].splitlines()[2:]
    assert [line.split()[:5:4] for line in lines] == [["stage1", "+384"], ["stage0", "+128"]]


def test_times_are_compared_only_from_benchmarks_and_with_their_spread():
    cold = patchprof.summary(nn.Linear(8, 8), torch.ones(2, 8))
    assert "\ntime" not in str(patchprof.compare(cold, cold))
    old, near, far = (replace(cold, timing=Timing(s, s - 1, s + 1, 9, 30)) for s in (4, 5, 8))
    said = " ".join(repr(patchprof.compare(old, far)).split())
    assert "time 4 s 8 s +4 s +100.0%" in said and "3 s to 5 s over 9 runs, and 7 s to 9 s" in said
    assert "noise" not in said and "may be noise" in " ".join(
        str(patchprof.compare(old, near)).split()
    )


def test_what_differs_besides_the_model_is_said_and_weights_are_in_bytes():
    old = patchprof.summary(nn.Linear(8, 8, bias=False), torch.ones(2, 8))
    new = patchprof.summary(
        nn.Linear(8, 8, bias=False).bfloat16(), torch.ones(4, 8).bfloat16(), train=True
    )
    said = " ".join(str(patchprof.compare(old, new)).split())
    assert "weights 256 B 128 B -128 B -50.0%" in said
    assert (
        "input, 2x8 -> 4x8; task, a forward pass -> training; weight dtype, float32 -> bfloat16"
        in said
    )


def rows_of(report, title):
    return [
        line.split("  ")[0] for line in report.partition(title)[2].split("\n\n")[0].splitlines()[2:]
    ]


def test_blocks_that_changed_alike_are_folded_and_the_records_are_not():
    def blocks(*widths):
        layers = (nn.Sequential(nn.Linear(8, n, False), nn.Linear(n, 8, False)) for n in widths)
        return profile_of(blocks=nn.Sequential(*layers))

    comparison = patchprof.compare(blocks(2, 2, 2, 2), blocks(4, 4, 3, 4, 1, 1))
    report = comparison.report()
    assert rows_of(report, "(with children)") == ["blocks.0-1,3 x3", "blocks.4-5 x2", "blocks.2"]
    expected = ["blocks.0-1,3.0-1 x6", "blocks.4-5 x2", "blocks.2.0-1 x2"]
    assert rows_of(report, "(without children)") == expected
    assert f"blocks.0-1,3.0-1 x6 changed 192 384 +{6 * 2 * 16}" in " ".join(report.split())
    assert len(comparison.modules) == 4 * 2 + 2
