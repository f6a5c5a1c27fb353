"""The flags that several commands share, and those that come from a record of options."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from ..reports import formats
from ..results import amounts
from ..results.records import CONVENTIONS, PHASES
from ..results.rows import MAKERS
from ..results.spelling import flag_of
from ..sizing.options import ModelOptions
from . import budgets

PAPER = "in tables, one unit a column, and booktabs in LaTeX"
_Value = TypeVar("_Value")


def explaining(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """argparse hides the message of a ValueError."""

    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def amount(unit: str) -> Callable[[str], int]:
    return explaining(lambda text: amounts.parse_quantity(text, unit=unit))


def add_options(
    command: argparse.ArgumentParser, record: type[ModelOptions], **changes: Mapping[str, object]
) -> None:
    """A flag for each field that has one. `changes` are the command's own settings for some."""
    for option in (one for one in fields(record) if one.metadata):
        settings: dict[str, Any] = {**option.metadata, **changes.get(option.name, {})}
        command.add_argument(flag_of(option.name), dest=option.name, default=None, **settings)


def given_options(options: argparse.Namespace, record: type[ModelOptions]) -> dict[str, Any]:
    """The keywords for the flags of `add_options` that were given."""
    values = {one.name: getattr(options, one.name) for one in fields(record) if one.metadata}
    return {name: value for name, value in values.items() if value is not None}


def add_output(
    add: Callable[..., object], known: Iterable[formats.Format], dest: str = "output"
) -> None:
    *others, last = (format.suffix for format in known if format is not formats.TRACE)
    help = f"also save as {', '.join(others)} or {last}"
    add("-o", "--output", dest=dest, action="append", default=[], metavar="FILE", help=help)


def add_for_a_profile(command: argparse.ArgumentParser) -> None:
    """The flags of a command whose result is a profile."""
    add_selection(add_report(command, formats.OF_PROFILE))
    add = add_budgets(command)
    add("--baseline", metavar="FILE", help="the saved profile that growth is measured from")
    codes = explaining(budgets.parse_codes)
    add("--fail-on", type=codes, metavar="CODE[,CODE...]", help=budgets.FAIL_ON)
    add_hardware(command)


def add_report(
    command: argparse.ArgumentParser, known: Iterable[formats.Format]
) -> Callable[..., object]:
    """Returns the function that adds more flags to the group, as `add_budgets` does."""
    add = command.add_argument_group("report").add_argument
    add_output(add, known)
    add("--convention", choices=CONVENTIONS, default="all", help="what the FLOPs include")
    return add


def add_selection(add: Callable[..., object]) -> None:
    add("--by", choices=list(MAKERS), help="what a line stands for (default: module)")
    add("--depth", type=int, metavar="N", help="the whole tree down to this depth")
    add("--sort", metavar="COLUMN", help="largest first by this column, such as flops or seconds")
    add("--columns", metavar="KEY[,KEY...]", help="such as params,flops,seconds")
    add("--phase", choices=PHASES, help="count only this phase")
    add("--match", metavar="TEXT", help="only names or types with this text, or fitting this glob")
    add("--no-fold", dest="fold", action="store_const", const=False, help="list repeated blocks")
    add("--skip-masked", action="store_true", help="leave out the pairs that attention masks")
    add("--paper", action="store_true", help=PAPER)


def add_hardware(command: argparse.ArgumentParser, can_compare: bool = False) -> None:
    add = command.add_argument_group("hardware").add_argument
    add(
        "--hardware",
        action="append" if can_compare else "store",
        metavar="NAME",
        help="estimate for this device, such as H100 or A100:tf32, or a .json file from patchprof"
        " measure; measure finds this machine's peaks, and measure:cpu those of one torch device"
        + ". With --decode, repeat it to compare several"
        * can_compare,
    )
    rate: dict[str, Any] = {"type": amount("bytes a second"), "metavar": "RATE"}
    add(
        "--peak-flops",
        type=amount("FLOP/s"),
        metavar="RATE",
        help="or for one with this FLOP/s, as 312T",
    )
    add("--bandwidth", **rate, help="and these bytes a second, as 2039G")
    add("--capacity", type=amount("bytes"), metavar="SIZE", help="and this memory, as 80GB")
    add("--link", **rate, help="the bytes a second that a device sends inside its host, as 450G")
    add("--network", **rate, help="the bytes a second that a device sends to other hosts, as 50G")


def add_budgets(command: argparse.ArgumentParser) -> Callable[..., object]:
    description = "A limit is an amount (4.2G, 16GiB), or growth over the baseline (+5%, +100M)."
    add = command.add_argument_group("budgets", description).add_argument
    for name, figure in budgets.BUDGETS.items():
        add(f"--max-{name}", type=explaining(figure.parse), metavar="LIMIT", help=figure.meaning)
    return add
