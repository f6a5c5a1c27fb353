"""``show``, ``diff`` and budgets."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
import samples


@pytest.fixture
def saved(cli):
    cli("model nets.py:narrow --input 1x8 -o old.json")  # 84 FLOPs, 46 parameters
    cli("model nets.py:wide --input 1x8 -o new.json")  # 126 and 68
    return cli


def test_show_and_diff_start_without_torch(tmp_path):
    path = str(samples.SAVED / "version-1.json")
    show = ["show", path, "-o", str(tmp_path / "p.html")]
    for command, said in ((show, "Transformer: "), (["diff", path, path], "No module or operator")):
        python = [sys.executable, "-X", "importtime", "-m", "patchprof"]
        done = subprocess.run([*python, *command], capture_output=True, text=True, check=True)
        assert said in done.stdout
        assert "tabulate" in done.stderr and "torch" not in done.stderr


def test_show_takes_the_reports_options_and_merges_several_files(saved):
    assert "\nlinear " in saved("show old.json --by operator --sort macs").out
    assert "Ranks: 2" in saved("show old.json old.json").out


def test_different_models_get_a_row_each_and_are_not_added_up(saved):
    status, out, err = saved("show old.json new.json -o both.csv --max-params 50")
    assert "different models" in err and "patchprof diff" in err and "Ranks" not in out
    rows = csv.DictReader(Path("both.csv").read_text().splitlines())
    assert [(row["model"], row["params"]) for row in rows] == [("old", "46"), ("new", "68")]
    assert status == 3 and "new: over budget" in err and "old: over" not in err
    assert saved("show old.json new.json -o merged.json").status == 2
    assert "old.json (2)" in saved("show --table old.json old.json").out


def test_diff(saved):
    status, out, _ = saved("diff old.json new.json -o changes.md")
    assert status == 0 and "+50.0%" in out


@pytest.mark.parametrize(
    "line, status",
    [
        ("show new.json --max-flops 126", 0),
        ("show new.json --max-flops 0.125K", 3),
        ("show new.json --max-params 67", 3),
        ("show new.json --max-memory 1KiB", 0),
        ("show new.json --max-memory 272B", 3),
        ("show new.json --baseline old.json --max-params +22", 0),
        ("diff old.json new.json --max-flops +50%", 0),
        ("diff old.json new.json --max-flops +49.9%", 3),
        ("show new.json --max-flops lots", 2),
        ("show new.json --max-flops 0,1K", 3),
        ("show new.json --max-macs 1KFLOPs", 2),
        ("diff old.json new.json --max-flops +49,9%", 3),
        ("diff old.json new.json --max-flops 110%", 2),
        ("show nets.py", 2),
        ("show missing.json", 2),
    ],
)
def test_exit_status(saved, line, status):
    result = saved(line)
    assert (result.status, bool(result.err)) == (status, bool(status))


def test_a_breach_names_the_modules_to_blame(saved):
    err = saved("diff old.json new.json --max-flops +5%").err
    assert err.splitlines()[1:] == ["  0: +32", "  2: +8", "  1: +2"]


def test_a_short_total_passes_no_budget(cli):
    samples.hostile().save("short.json")
    status, _, err = cli("show short.json --max-flops 1T")
    assert status == 3 and "uncounted: tanh" in err


def test_a_reader_that_leaves_early_does_not_pass_a_budget():
    path = str(samples.SAVED / "version-1.json")
    command = [sys.executable, "-m", "patchprof", "show", path, "--max-flops", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 3
