import csv
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import patchprof
from patchprof.cli.main import main

ROW = 8 * 4 + 4 * 2  # the MACs of one row in nets.narrow


@pytest.mark.parametrize(
    "arguments, rows",
    [
        ("nets.py:narrow --input 3x8", 3),
        ("nets:narrow --input (3,8) --batch 5", 5),
        ("nets.py:text --input 2x7:int64", 14),
    ],
)
def test_a_factory(cli, arguments, rows):
    status, out, err = cli(f"model {arguments} -o p.json -o p.md")
    assert (status, err, "time" in out) == (0, "", False)
    assert patchprof.load("p.json").macs() == rows * ROW
    assert Path("p.md").read_text().startswith("| module")


@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_a_model_by_name(cli, library):
    pytest.importorskip(library)
    assert "1.814 G" in cli(f"model {library}:resnet18").out


def test_a_real_run_is_timed(cli):
    assert "FLOP/s" in cli("model nets.py:narrow --input 3x8 --device cpu").out


def test_a_sweep_is_one_table_with_estimates(cli):
    line = "model nets.py:narrow --input 1x8 --batch 1,1000 --train -o sweep.csv"
    status, out, _ = cli(f"{line} --peak-flops 1T --bandwidth 1G --capacity 10KB")
    rows = list(csv.DictReader(Path("sweep.csv").read_text().splitlines()))
    step = 3 * ROW - 8 * 4
    assert [(int(row["macs"]), row["fits"]) for row in rows] == [
        (step, "True"),
        (1000 * step, "False"),
    ]
    assert status == 0 and "least time (est.)" in out


def test_several_models_are_one_table_and_one_that_fails_spares_the_rest(cli):
    specs = "nets.py:narrow nets.py:absent nets.py:wide"
    status, out, err = cli(f"model {specs} --input 1x8 --hardware H100 -o t.csv -o t.tex")
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [(row["model"], row["macs"]) for row in rows] == [("narrow", "40"), ("wide", "60")]
    assert status == 2 and err.startswith("patchprof: absent is left out: unknown factory")
    assert "fits (est.)" in out and r"\toprule" in Path("t.tex").read_text()


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("nets.py:narrow nets.py:wide", "--input"),
        ("nets.py:narrow --input 1x8 --link 1G", "add --hardware"),
        ("resnet50", "torchvision:NAME"),
        ("nets.py:narow", "'narrow'"),
        ("missing.py:net", "no file missing.py"),
        ("no_such.module:net", "no module"),
        ("nets.py:narrow", "--input"),
        ("nets.py:narrow --input 3y8", "not an input shape"),
        ("nets.py:narrow --input 3x9", "failed on the input 3x9"),
        ("nets.py:narrow --input 3x8 --dtype flaot16", "'float16'"),
        ("nets.py:narrow --input 3x8 --device cuda:99", "--hardware"),
        ("nets.py:narrow --input 3x8 --hardware H900", "'H800 SXM'"),
        ("nets.py:narrow --input 3x8 --decode", "does not generate"),
        ("nets.py:narrow --input 3x8 --checkpointing", "--train"),
        ("nets.py:narrow --input 3x8 --batch 0", "from 1 up"),
        ("nets.py:narrow --input 3x8 -o p.xlsx", "'.xlsx'"),
        ("nets.py:narrow --input 3x8 --max-flops +5%", "--baseline"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, cause):
    status, out, err = cli(f"model {arguments}")
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    "text, cause", [(None, "no config.json"), ("{", "not valid JSON"), ("{}", "model_type")]
)
def test_a_bad_config(cli, text, cause):
    pytest.importorskip("transformers")
    if text:
        Path("config.json").write_text(text)
    assert cause in cli("model hf:.").err


def test_an_option_that_a_table_cannot_follow_does_not_lose_it(cli):
    status, out, err = cli("model nets.py:narrow nets.py:wide --input 1x8 --depth 1 --columns x")
    assert status == 2 and "ignores it" in err and "unknown column 'x'" in err and "wide" in out


def test_a_missing_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert cli("model timm:resnet18").err.endswith("pip install timm\n")


def test_the_traceback_on_request(cli):
    with pytest.raises(ValueError, match="failed on the input"):
        cli("model nets.py:narrow --input 3x9 --traceback")


@pytest.mark.parametrize(
    "flags, status, said",
    [
        ("--input 64x8 --train --max-flops +2%", 0, ""),
        ("--input 1x8 --train --max-flops +2%", 2, "input is 64x8, but this one's is 1x8"),
        ("--input 64x8 --max-memory +2%", 2, "task is training, but this one's is a forward pass"),
        ("--input 1x8 --max-params +2% --max-flops 1G", 0, ""),
    ],
)
def test_growth_is_judged_only_against_a_baseline_of_the_same_job(
    tmp_path, capsys, flags, status, said
):
    baseline = str(tmp_path / "old.json")
    assert main([*["model", "helpers:square", "--input", "64x8", "--train", "-o"], baseline]) == 0
    assert main(["model", "helpers:square", "--baseline", baseline, *flags.split()]) == status
    assert said in capsys.readouterr().err


def test_a_real_run_shows_parameters_and_macs_by_module(cli):
    out = cli("model nets.py:narrow --input 3x8 --device cpu").out
    assert "bandwidth" not in out and "0 Linear 36 96 " in " ".join(out.split())


def test_image_sizes_sweep_and_a_vit_is_built_for_each(cli):
    pytest.importorskip("timm")
    assert cli("model timm:test_vit --image 32,64x32,(32,96) -o s.csv -o s.svg").status == 0
    rows = list(csv.DictReader(Path("s.csv").read_text().splitlines()))
    assert [row["image"] for row in rows] == ["32x32", "64x32", "32x96"]
    width, layers, hidden, classes = 64, 6, 192, 1000
    for row, patches in zip(rows, (4, 8, 12), strict=True):
        tokens = patches + 1
        block = tokens * width * (4 * width + 2 * hidden + 2 * tokens)
        assert int(row["macs"]) == (patches * 3 * 16 * 16 + classes) * width + layers * block
    assert "image size 64x32" in "".join(ElementTree.parse("s.svg").getroot().itertext())


def test_a_chart_of_several_models_has_a_line_each_and_their_names_stay_text(cli):
    Path("odd.py").write_text("import nets\nglobals()['<b>&'] = nets.wide\n")
    assert cli("model nets.py:narrow odd.py:<b>& --input 1x8 --batch 1,100 -o s.svg").status == 0
    texts = set(ElementTree.parse("s.svg").getroot().itertext())
    assert {"narrow", "<b>&", "batch size (log scale)"} <= texts
    assert f"narrow, batch size 100: {(2 * ROW + 4) / 10} K" in texts


def test_a_wide_table_keeps_its_names_whole_and_names_its_device_once(cli):
    pytest.importorskip("timm")
    models = "timm:test_vit timm:test_efficientnet"
    status, out, _ = cli(f"model {models} --image 32,64 --hardware L4 -o s.svg")
    assert status == 0 and max(map(len, out.splitlines())) <= 120
    assert out.count("test_efficientnet, image 64x64") == 2 and "fits (est.)" in out
    said = "Estimates are for L4, at each row's own precision."
    assert out.count("Estimates are for") == 1 and said in out
    assert said in "".join(ElementTree.parse("s.svg").getroot().itertext())


def test_a_chart_needs_a_sweep(cli):
    status, _, err = cli("model nets.py:narrow --input 1x8 -o s.svg")
    assert status == 2 and "a chart needs a sweep" in err
