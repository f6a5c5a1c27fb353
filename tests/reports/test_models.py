import csv
import io
import shutil
import subprocess
from dataclasses import replace

import pytest
import samples
import torch
from helpers import run
from torch import nn

import patchprof
from patchprof.results.records import Timing


def linear(width):
    """Weights are ``1000 * width``, and each of the 2,000 rows meets every one."""
    return run(
        nn.Linear(1000, width, bias=False, device="meta"), torch.ones(2000, 1000, device="meta")
    )


def cells(latex):
    lines = (line for line in latex.splitlines() if line.endswith("\\\\"))
    return [[cell.strip() for cell in line[:-2].split(" & ")] for line in lines]


def test_a_paper_gets_booktabs_and_one_unit_a_column():
    models = {"small_a": linear(30), "large": linear(2500)}
    latex = patchprof.table(models, columns=["params", "macs"]).table("latex")
    assert cells(latex) == [
        ["model", "params (M)", "MACs (G)"],
        [r"small\_a", "0.030", "0.060"],
        ["large", "2.500", "5.000"],
    ]
    assert all(rule in latex for rule in (r"\toprule", r"\midrule", r"\bottomrule"))
    assert r"\hline" not in latex


def test_a_figure_too_small_for_its_unit_is_not_shown_as_zero():
    models = {"a": samples.saved(), "b": linear(10**6), "c": linear(10**6)}
    latex = patchprof.table(models, columns="macs").table("latex")
    assert cells(latex)[1] == ["a", r"\textless{}0.0001"]


def test_a_profiles_own_table_can_be_for_a_paper_too():
    p = linear(2500)
    latex = p.table("latex", paper=True, columns=["macs"])
    assert cells(latex) == [["module", "MACs (G)"], ["(model)", "5.00"]]
    assert r"\toprule" in latex and r"\toprule" not in p.table("latex")


def test_rows_are_named_by_their_files_and_none_is_lost(tmp_path):
    paths = [tmp_path / "a" / "p.json", tmp_path / "b" / "p.json", tmp_path / "wide.json"]
    for width, path in enumerate(paths, 1):
        linear(width).save(path)
    listing = patchprof.table([*paths, linear(4), linear(5), paths[0]])
    rows = list(csv.DictReader(io.StringIO(listing.table("csv"))))
    assert [int(row["macs"]) for row in rows] == [2_000_000 * n for n in (1, 2, 3, 4, 5, 1)]
    assert [row["model"] for row in rows[2:5]] == ["wide", "Linear (4)", "Linear (5)"]
    assert str(tmp_path / "b") in rows[1]["model"]


def test_latency_and_throughput_appear_only_if_timed():
    untimed = linear(8)
    assert not {"seconds", "samples_per_second"} & patchprof.table([untimed]).rows()[0].keys()
    timed = replace(untimed, timed=True, timing=Timing(0.25, 0.2, 0.3, 20, 30, samples=2000))
    first, second = patchprof.table({"timed": timed, "untimed": untimed}).rows()
    assert (first["seconds"], first["samples_per_second"], second["seconds"]) == (0.25, 8000, None)
    cold = patchprof.summary(nn.Linear(4, 2), torch.ones(3, 4))
    (line,) = patchprof.table([cold]).rows()
    assert "seconds" not in line and line["activations"] == 3 * 2


@pytest.mark.parametrize("suffix", [".txt", ".md", ".rst", ".tex", ".html"])
def test_a_short_total_is_flagged_under_its_models_name(tmp_path, suffix):
    listing = patchprof.table({"whole": linear(8), "partial": samples.hostile()})
    listing.save(path := tmp_path / f"t{suffix}")
    shown = [line for line in path.read_text().splitlines() if not line.startswith("%")]
    assert any("partial" in line and "totals are too low" in line for line in shown)


def test_bad_input():
    with pytest.raises(ValueError, match="at least one"):
        patchprof.table([])
    with pytest.raises(TypeError, match="a list or a dictionary"):
        patchprof.table(samples.saved())
    with pytest.raises(ValueError, match="'macs'"):
        patchprof.table([samples.saved()], columns=["gmacs"])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_latex_compiles(tmp_path):
    awkward = [*samples.HOSTILE[:5], "*starred", "[bracketed]"]
    patchprof.table(dict.fromkeys(awkward, linear(8))).save(tmp_path / "models.tex")
    samples.saved().save(tmp_path / "modules.tex", paper=True)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}"
        r"\begin{document}\input{models}\input{modules}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout


def test_a_papers_row_says_what_was_measured_and_where():
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).bfloat16()
    p = patchprof.summary(model, torch.ones(3, 8).bfloat16(), time=True)
    [row] = patchprof.table([p]).rows()
    assert (row["input"], row["dtype"], row["weight_bytes"]) == (
        "3x8",
        "bfloat16",
        2 * (36 + 16) + 8,
    )
    assert (row["threads"], row["seconds"]) == (torch.get_num_threads(), p.timing.median)
    assert row["processor"] == p.timing.processor != ""


@pytest.mark.parametrize(
    "widths, expected",
    [
        ((60, 500, 14_330), ["params (M)", "0.060", "0.500", "14.330"]),
        ((5_000, 25_000, 1_200_000), ["params (M)", "5.00", "25.00", "1,200.00"]),
        ((7 * 10**6, 70 * 10**6), ["params (B)", "7.00", "70.00"]),
    ],
)
def test_units_are_those_of_papers(widths, expected):
    latex = patchprof.table(list(map(linear, widths)), columns=["params"]).table("latex")
    assert [line[1] for line in cells(latex)] == expected


def test_extra_columns():
    models = {"a": linear(8), "b": linear(9)}
    extra = {"top_1 | %": [76.1, torch.tensor(80.25)], "=source": {"b": "ours & theirs"}}
    listing = patchprof.table(models, columns=[], extra=extra)
    assert cells(listing.table("latex")) == [
        ["model", r"top\_1 \textbar{} \%", "=source"],
        ["a", "76.10", ""],
        ["b", "80.25", r"ours \& theirs"],
    ]
    assert r"top_1 \| %" in listing.table("markdown") and "'=source" in listing.table("csv")
    for wrong, cause in (
        ({"x": [1]}, "each of the 2"),
        ({"x": {"c": 1}}, "unknown model"),
        ({"macs": [1, 2]}, "title"),
    ):
        with pytest.raises(ValueError, match=cause):
            patchprof.table(models, extra=wrong)


def test_csv_says_what_was_uncounted():
    model = nn.Linear(8, 8)
    with patchprof.profile(model, rules={"linear": lambda out: 1 / 0}) as short:
        model(torch.ones(8))
    listing = patchprof.table({"whole": linear(8), "short": short}, columns=["macs"])
    rows = csv.DictReader(io.StringIO(listing.table("csv")))
    assert [row["uncounted"] for row in rows] == ["", "linear x1"]
    for options in (dict(by="parameter"), dict(columns=["macs"])):
        assert next(csv.DictReader(io.StringIO(short.table("csv", **options))))["uncounted"]
