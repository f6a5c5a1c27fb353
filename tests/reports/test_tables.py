import csv
import io
import re

import pytest
import samples


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("phase", [None, "forward", "backward"])
@pytest.mark.parametrize("by", ["module", "type", "operator", "parameter", "call"])
def test_the_columns_add_up(by, phase):
    p = samples.saved()
    rows = read_csv(p.table("csv", by=by, phase=phase))
    rows = [row for row in rows if row.get("depth", "0") == "0"]
    totals = {"macs": p.macs(phase=phase), "flops": p.flops(phase=phase), "params": p.params()}
    for column in totals.keys() & rows[0].keys():
        assert sum(int(row[column]) for row in rows) == totals[column]


@pytest.mark.parametrize("fold", [False, True])
def test_a_parent_is_its_own_work_and_its_childrens(fold):
    rows = read_csv(samples.saved().table("csv", fold=fold))
    for position, row in enumerate(rows):
        below = int(row["own_flops"])
        for other in rows[position + 1 :]:
            if int(other["depth"]) <= int(row["depth"]):
                break
            below += int(other["flops"]) * (int(other["depth"]) == int(row["depth"]) + 1)
        assert below == int(row["flops"])


def test_rows_make_a_data_frame():
    frame = pytest.importorskip("pandas").DataFrame(samples.saved().rows()).set_index("module")
    assert frame.loc["blocks.0.qkv", "params"] == 17 * 48


def test_csv_holds_no_formula():
    names = [row["module"] for row in read_csv(samples.hostile().table("csv"))]
    assert "'=cmd|' /C calc'!A0" in names
    assert not any(name.startswith(("=", "+", "-", "@")) for name in names)


def test_markdown_keeps_its_cells_and_holds_no_markup():
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    page = parser.render(samples.hostile().table("markdown"))
    assert set(re.findall(r"<(\w+)", page)) == {"table", "thead", "tbody", "tr", "th", "td", "p"}
    assert all(f">{name}</td>" in page for name in samples.HOSTILE[1:3])


def test_rst_parses_to_the_same_names():
    core = pytest.importorskip("docutils.core")
    tree = core.publish_doctree(
        samples.hostile().table("rst"), settings_overrides={"halt_level": 2}
    )
    cells = {node.astext() for node in tree.findall() if node.tagname == "entry"}
    assert set(samples.HOSTILE[:4]) <= cells


def test_latex_has_no_bare_special_character():
    text = samples.hostile().table("latex")
    assert r"50\%\_of\_\$x\$ \& \textbackslash{}input\{y\}" in text
    assert not re.search(r"(?<!\\)[%_$#]", text)


def test_a_table_says_what_it_lacks():
    assert "totals are too low" in samples.hostile().table()


@pytest.mark.parametrize(
    "suffix, start",
    [(".csv", "module,"), (".md", "| module"), (".rst", "==="), (".tex", r"\begin{tabular}")]
    + [(".txt", "Transformer:"), (".HTML", "<!doctype html>"), (".json", '{"format"')],
)
def test_the_suffix_picks_the_format(tmp_path, suffix, start):
    samples.saved().save(path := tmp_path / f"p{suffix}")
    assert path.read_text().startswith(start)
