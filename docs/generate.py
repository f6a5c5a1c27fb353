"""Writes the pages that come from the code: python docs/generate.py"""

import argparse
import inspect
import textwrap
from collections import defaultdict
from pathlib import Path

from tabulate import tabulate

from patchprof.cli.parser import build_parser
from patchprof.hardware.datasheets import DEVICES
from patchprof.rules.registry import RULES

NOTICE = ".. Written by docs/generate.py. Change the code, and run that."


def heading(text, mark):
    return f"{text}\n{mark * len(text)}"


def paragraph(text, indent=""):
    options = dict(break_long_words=False, break_on_hyphens=False)
    return textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent, **options)


def operators():
    kinds = defaultdict(lambda: defaultdict(list))
    for name, rule in sorted(RULES.items()):
        price = inspect.getdoc(rule.price) if rule.price else "Free"
        kinds[rule.kind][price].append(f"``{name}``" + " \\*" * rule.deepspeed)
    yield heading("Operator table", "=")
    yield paragraph(
        "The FLOPs of each operator that has a rule of its own. `What is counted <counting.rst>`_"
        ' defines the MACs. A star marks those in the "deepspeed" convention.'
    )
    yield paragraph(
        "Any other operator that ATen tags as pointwise costs one FLOP an output element, and one"
        " that it tags as a reduction costs one an input element. Views are free. A ``_foreach_``"
        " operator costs what its namesake does."
    )
    for kind, prices in sorted(kinds.items(), key=lambda item: ("Free" in item[1], item[0])):
        yield heading(kind, "-")
        yield ".. list-table::\n    :header-rows: 1\n\n    * - FLOPs\n      - Operators"
        for price, names in prices.items():
            listed = paragraph(", ".join(names), " " * 8).lstrip()
            yield f"    * - {price}\n      - {listed}"


def commands():
    parser = build_parser()
    yield heading("Command reference", "=")
    yield paragraph(f"`Command line <command-line.rst>`_ has examples. {parser.epilog}")
    choices = next(a for a in parser._actions if isinstance(a, argparse._SubParsersAction)).choices
    for name, command in choices.items():
        yield heading(f"patchprof {name}", "-")
        yield command.description
        for group in command._action_groups:
            if group.description:
                yield paragraph(group.description)
            for action in (a for a in group._group_actions if a.dest != "help"):
                text = action.help.replace("%%", "%")
                yield f"``{spelling(action)}``\n{paragraph(text, ' ' * 4)}"


def spelling(action):
    value = "|".join(action.choices or ()) or action.metavar or action.dest.upper()
    value = {0: "", "?": f"[{value}]", "+": f"{value} ..."}.get(action.nargs, value)
    return f"{', '.join(action.option_strings)} {value}".strip()


def devices():
    yield heading("Devices", "=")
    yield paragraph(
        "A name can be short (``\"H100\"``) or the driver's. With none, the profile's own device is"
        " used. An unknown device gets no guess: `measure it <time.rst#your-own-device>`_, or give"
        " ``patchprof.Peaks(flops, bandwidth, memory)``."
    )
    yield paragraph(
        "Rates are dense TFLOP/s, and a blank is a rate that the device lacks or that is not known."
        ' "GB/s" is the memory\'s bandwidth. "MiB" is its size as the driver reports it, and for'
        ' AMD\'s devices the nominal size. "Link" and "Network" are the GB/s that one device can'
        " send inside its host and to other hosts."
    )
    titles = [
        "Device",
        "FP32",
        "TF32",
        "16-bit",
        "FP8",
        "INT8",
        "FP4",
        "GB/s",
        "MiB",
        "Link",
        "Network",
    ]
    lines = (
        (name, d.fp32, d.tf32, d.fp16, d.fp8, d.int8, d.fp4, d.bandwidth, d.memory, *d.host[:2])
        for name, d in DEVICES.items()
    )
    yield tabulate(lines, titles, "rst", floatfmt=".6g")
    yield Path(__file__).with_name("devices.in").read_text().rstrip()


PAGES = {"devices.rst": devices, "operators.rst": operators, "commands.rst": commands}


def text_of(name):
    return "\n\n".join([NOTICE, *PAGES[name]()]) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        Path(__file__).with_name(name).write_text(text_of(name))
