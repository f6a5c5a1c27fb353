"""``show``, ``diff`` and budgets."""

import subprocess
import sys

import pytest
import samples


@pytest.fixture
def saved(cli):
    cli("model nets.py:narrow --input 1x8 -o old.json")  # 84 FLOPs, 46 parameters
    cli("model nets.py:wide --input 1x8 -o new.json")  # 126 and 68
    return cli


def test_show_and_diff_start_without_torch(tmp_path):
    path = str(samples.SAVED / "version-1.json")
    for command in (["show", path, "-o", str(tmp_path / "p.html")], ["diff", path, path]):
        python = [sys.executable, "-X", "importtime", "-m", "patchprof"]
        done = subprocess.run([*python, *command], capture_output=True, text=True, check=True)
        assert done.stdout.startswith("Transformer: ")
        assert "tabulate" in done.stderr and "torch" not in done.stderr


def test_show_takes_the_reports_options_and_merges_several_files(saved):
    assert "\nlinear " in saved("show old.json --by operator --sort macs").out
    assert "Ranks: 2" in saved("show old.json new.json").out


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
