"""The report for a terminal."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from tabulate import tabulate

from ..results import units
from ..results.measurements import Measurements
from ..results.records import OUTSIDE_NAME, SIZING
from ..results.rows import Line
from . import advising, compiled, header, lost_time
from .columns import COLUMNS, cell
from .escaping import printable
from .readable import SCOPE_NOTE, ran_once_cold
from .remarks import ADVICE, NOTHING_UNCOUNTED, notes, shortfall
from .selection import Selection
from .tables import laid_out

HEIGHT, WIDTH = 45, 120
_TOP_OPERATORS, _TOP_PLACES, _LEAST_ROOM = 5, 3, 12
_SHORTEST_NAME = 10
_LABELS = {"": "(model)", OUTSIDE_NAME: "(outside any module)"}
_INDENT = "\ue000"  # tabulate strips spaces; no cell holds this, since it is not printable
_BOLD, _YELLOW, _PLAIN = "\x1b[1m", "\x1b[33m", "\x1b[0m"


def render(profile: Measurements, selection: Selection, color: bool) -> str:
    heading = f"{header.title(profile)}: {header.setting(profile, selection.convention)}"
    head = [*wrapped([heading]), "", *_phases(profile, selection), ""]
    facts = header.facts(profile, selection.peaks(profile), selection.phase)
    operators, foot, advice = [], [], []
    if selection.by == "module":
        operators, advice = _operators(profile, selection), _advice(profile, selection)
        foot += [*_kernels(profile, selection), *_lost_time(profile, selection)]
        facts += compiled.graph_breaks(profile)
        facts += [SCOPE_NOTE] if profile.scopes else []
    foot += wrapped([*facts, *notes(profile)]) + advice
    short = shortfall(profile, None, selection.phase)
    warnings = wrapped(short or [NOTHING_UNCOUNTED])
    room = HEIGHT - len(head) - len(foot) - len(warnings) - 3
    lines = selection.lines(profile, max(room - len(operators), _LEAST_ROOM))
    is_one_screen = selection.depth is None and selection.match is None
    if is_one_screen and len(lines) + len(operators) > room and (advice or profile.at_peak):
        # The table of operators gives way, since by="operator" has it whole.
        operators, lines = [], selection.lines(profile, max(room, _LEAST_ROOM))
    report = [*head, *_grid(lines, selection.keys(profile, lines)), "", *operators, *foot]
    report += warnings
    if color:
        ruled = [n - 1 for n, line in enumerate(report) if line.startswith("--") and n]
        for number in (0, *ruled):
            report[number] = _BOLD + report[number] + _PLAIN
        if short:
            report[-len(warnings) :] = [_YELLOW + line + _PLAIN for line in warnings]
    return "\n".join(report)


def wrapped(sentences: Sequence[str]) -> list[str]:
    """Lines that never part a number from its unit."""
    lines = []
    for sentence in map(printable, sentences):
        if sentence.startswith(ADVICE):  # code to paste, which a line break could spoil
            lines.append(sentence)
        else:
            glued = re.sub(r"(?<=\d) ", "\0", sentence)
            lines += textwrap.wrap(glued, WIDTH, subsequent_indent="    ")
    return [line.replace("\0", " ") for line in lines]


def grid(titles: Sequence[str], cells: list[list[str]], is_text: Sequence[bool]) -> list[str]:
    """Aligned columns. If they are too wide, the widest text is shortened."""
    cells = [[printable(text) for text in row] for row in cells]
    widths = [
        max([len(title) + 2, *(len(row[n]) for row in cells)]) for n, title in enumerate(titles)
    ]
    shrinkable = [n for n, text in enumerate(is_text) if text]
    while shrinkable and sum(widths) + 2 * (len(widths) - 1) > WIDTH:
        # Names matter most, so the first column may be twice as wide as another.
        widest = max(shrinkable, key=lambda n: widths[n] if n else widths[n] / 2)
        if widths[widest] <= 12:
            break
        excess = sum(widths) + 2 * (len(widths) - 1) - WIDTH
        widths[widest] -= max(min(excess, widths[widest]) // 8, 1)
    columns = [_fitted(texts, width) for *texts, width in zip(*cells, widths, strict=True)]
    table = tabulate(
        list(zip(*columns, strict=True)),
        titles,
        colalign=["left" if text else "right" for text in is_text] if cells else None,
        disable_numparse=True,
    )
    return [line.rstrip() for line in table.replace(_INDENT, " ").splitlines()]


def _fitted(texts: list[str], width: int) -> list[str]:
    """A name gives way before its indent does, since the indent says whose child it is."""
    indents = [len(text) - len(text.lstrip(" ")) for text in texts]
    deepest = max(width - _SHORTEST_NAME, 0) if any(len(text) > width for text in texts) else width
    if max(indents, default=0) > deepest:
        indents = [min(indent // 2, deepest) for indent in indents]
    return [
        _INDENT * indent + _shortened(text.lstrip(" "), width - indent)
        for text, indent in zip(texts, indents, strict=True)
    ]


def _shortened(name: str, room: int) -> str:
    """The start of a class's name or a phrase says the most, and the end of any other name."""
    if len(name) <= room:
        return name
    is_phrase = " " in name and not name[-1].isdigit()
    keeps_start = "." not in name and (name[0].isupper() or is_phrase)
    return name[: room - 2] + ".." if keeps_start else ".." + name[2 - room :]


def _grid(lines: list[Line], keys: list[str]) -> list[str]:
    cells = [[cell(key, line.get(key)) for key in keys] for line in lines]
    for row, line in zip(cells, lines, strict=True):
        if "label" in line:
            label: str = line["label"]
            row[0] = "  " * min(line["depth"], WIDTH) + _LABELS.get(label, label)
    return grid([COLUMNS[k].title for k in keys], cells, [COLUMNS[k].is_text for k in keys])


def _phases(profile: Measurements, selection: Selection) -> list[str]:
    ran: list[str | None] = [selection.phase] if selection.phase else [*header.phases(profile)]
    cells = []
    for phase in ran + [None] * (len(ran) > 1):
        flops = profile.flops(phase=phase, convention=selection.convention)
        row = [phase or "total", units.count(profile.macs(phase=phase)), units.count(flops)]
        if (seconds := profile.seconds(phase=phase)) is not None and not ran_once_cold(profile):
            row += [units.duration(seconds), units.rate(flops / seconds) if seconds else ""]
        cells.append(row)
    titles = ["phase", "MACs", "FLOPs", "time", "achieved"][: len(cells[0])]
    return grid(titles, cells, [title == "phase" for title in titles])


def _operators(profile: Measurements, selection: Selection) -> list[str]:
    lines = replace(selection, by="operator", sort=None, match=None).lines(profile)
    measure, keys = "flops", "operator calls macs flops flops_share"
    if any(line.get("seconds") for line in lines):
        measure = "seconds"
        keys = "operator calls flops seconds seconds_share flops_per_second"
        keys += " bytes_per_second" * (profile.kind != SIZING)
    ranked = sorted((line for line in lines if line[measure]), key=lambda line: -line[measure])
    return [*_grid(ranked[:_TOP_OPERATORS], keys.split()), ""] if ranked else []


def _advice(profile: Measurements, selection: Selection) -> list[str]:
    """It is for the whole step, so a report of one phase has none."""
    device, found = ("", []) if selection.phase else advising.for_report(profile, selection.device)
    if not found:
        return []
    shown, others = found[:_TOP_PLACES], ", ".join(one.code for one in found[_TOP_PLACES:])
    items = [f"{n}. {advising.sentence(one, profile)}" for n, one in enumerate(shown, 1)]
    return wrapped([f"What to change first on {device}{others and f' (then {others})'}:", *items])


def _kernels(profile: Measurements, selection: Selection) -> list[str]:
    lines = compiled.slowest_kernels(profile, selection.phase, _TOP_PLACES)
    return [*grid(*laid_out(compiled.KERNEL_COLUMNS, lines)), ""] if lines else []


def _lost_time(profile: Measurements, selection: Selection) -> list[str]:
    lines = lost_time.worst_places(profile, selection.device, selection.phase, _TOP_PLACES)
    return [*grid(*laid_out(lost_time.COLUMNS, lines)), ""] if lines else []
