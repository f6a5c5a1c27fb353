"""``patchprof model``: the sizing of one model or several, at one size or several."""

import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from itertools import product, starmap
from pathlib import Path

from ..api.result import Profile
from ..hardware.devices import Peaks
from ..reports import formats, sweep
from ..reports.listing import Listing
from ..reports.sweep import Point
from ..results.records import Shape
from ..results.spelling import as_flags
from ..sizing.options import SizeOptions
from . import flags
from .console import Console, one_line
from .outputs import Outputs
from .progress import working
from .status import BAD_INPUT

PURPOSE = "count a model's parameters, FLOPs and memory from its name or code, without its weights"


def add_flags(command: ArgumentParser) -> None:
    command.add_argument(
        "spec",
        nargs="+",
        help="hf:FOLDER (or a hub name), torchvision:NAME, timm:NAME, package.module:factory or"
        " file.py:factory; several make one table",
    )
    sizes = {"type": flags.explaining(_sizes), "metavar": "N[,N...]"}
    flags.add_options(
        command,
        SizeOptions,
        batch={**sizes, "help": "the batch size (default: 1); several make a sweep"},
        seq={**sizes, "help": "the sequence length (default: 128); several make a sweep"},
        image={
            "type": flags.explaining(_images),
            "metavar": "HxW[,HxW...]",
            "help": "the image size, such as 224 or 480x640, or none for a text-only prompt;"
            " several make a sweep. -o FILE.svg saves any sweep's chart",
        },
    )
    flags.add_for_a_profile(command)


def _sizes(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d{0,11}(\s*,\s*[1-9]\d{0,11})*", text.strip()):
        raise ValueError(f"{text!r} is not a whole number from 1 up, or a list such as 1,8,32")
    return list(dict.fromkeys(map(int, text.split(","))))


def _images(text: str) -> list[Shape]:
    """Commas part the sizes, except inside brackets, as in ``(224, 320)``."""
    from ..sizing.inputs import parse_image

    sizes = re.split(r",(?![^(\[]*[)\]])", text)
    return list(dict.fromkeys(parse_image(size.strip()) or () for size in sizes))


def _outputs(options: Namespace, console: Console, models: int, points: int) -> Outputs:
    if points > 1:
        return Outputs.of_table(options, console, formats.OF_SWEEP)
    if any(path.lower().endswith(formats.SVG.suffix) for path in options.output):
        raise ValueError("a chart needs a sweep; give --batch, --seq or --image several sizes")
    return Outputs.of_table(options, console) if models > 1 else Outputs(options, console)


@as_flags()
def main(options: Namespace, console: Console) -> int:
    sizes = (getattr(options, axis) or [None] for axis in Point._fields)
    points, names = list(starmap(Point, product(*sizes))), _short_names(options.spec)
    jobs = list(product(names, points))
    outputs = _outputs(options, console, len(names), len(points))
    if options.optimizer and not options.train:
        raise ValueError("an optimizer only matters to training; add --train")
    given, profiles, runs, failures = flags.given_options(options, SizeOptions), {}, [], []
    with working(options.traceback) as stage:
        from ..sizing.size import size

        for spec, point in jobs:
            label = _label(names[spec], point, points)
            try:
                given.update(point._asdict(), image="none" if point.image == () else point.image)
                profiles[label] = size(spec, progress=stage, **given)
                runs.append((names[spec], point))
            except Exception as error:  # the other rows are still worth having
                if options.traceback or not jobs[1:]:
                    raise
                failures.append((label, one_line(error)))
    if not profiles and len({problem for _, problem in failures}) == 1:
        raise ValueError(failures[0][1])
    for label, problem in failures:
        console.say(f"{label} is left out: {problem}")
    status = _deliver(outputs, profiles, runs, len(names) == 1) if profiles else 0
    return max(status, BAD_INPUT if failures else 0)


def _deliver(
    outputs: Outputs, profiles: dict[str, Profile], runs: list[tuple[str, Point]], is_of_one: bool
) -> int:
    """`runs` has each profile's model and point. `is_of_one`: only one model was asked for."""
    first = next(iter(profiles.values()))
    if outputs.known is formats.OF_PROFILE:
        return outputs.deliver(first)

    def finish(table: Listing, device: str | Peaks | None) -> Listing:
        is_sweep = outputs.known is formats.OF_SWEEP
        return sweep.with_chart(table, runs, first, device) if is_sweep else table

    if not is_of_one:
        return outputs.deliver_models(profiles, finish)
    done = {point: outputs.view(p) for (_, point), p in zip(runs, profiles.values(), strict=True)}
    status = outputs.deliver_table(
        lambda device: finish(sweep.table(done, outputs.convention, device), device)
    )
    return max(status, *(outputs.judge(profile, label) for label, profile in profiles.items()))


def _short_names(specs: list[str]) -> dict[str, str]:
    """``torchvision:resnet18`` is ``resnet18``, unless another model is too."""
    short = {spec: Path(spec.rpartition(":")[2]).name or spec for spec in specs}
    uses = Counter(short.values())
    return {spec: name if uses[name] == 1 else spec for spec, name in short.items()}


def _label(name: str, point: Point, points: list[Point]) -> str:
    """The model's name, and whichever sizes vary."""
    return name + "".join(f", {axis} {point.label(axis)}" for axis in sweep.varying(points))
