"""``patchprof show``, which reads saved profiles and imports no torch."""

from argparse import ArgumentParser, Namespace

from ..api.comparing import distinct_names
from ..api.result import load, merge
from ..results.merging import NotRanksError
from ..results.spelling import as_flags
from . import flags
from .console import Console
from .outputs import Outputs

PURPOSE = "print or convert saved profiles"


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="a profile saved as .json. Several from the ranks of one job are merged, and several"
        " from different models make a table",
    )
    add("--table", action="store_true", help="make a table with a row per file, and never merge")
    flags.add_for_a_profile(command)


@as_flags()
def main(options: Namespace, console: Console) -> int:
    if options.table:
        return _side_by_side(options, console)
    outputs = Outputs(options, console)
    try:
        profile = merge(options.files) if options.files[1:] else load(options.files[0])
    except NotRanksError as error:
        console.say(str(error))
        return _side_by_side(options, console)
    return outputs.deliver(profile, is_fresh=False)


def _side_by_side(options: Namespace, console: Console) -> int:
    outputs = Outputs.of_table(options, console)
    profiles = list(map(load, options.files))
    labels = distinct_names(options.files, profiles)
    return outputs.deliver_models(dict(zip(labels, profiles, strict=True)))
