"""``patchprof measure``: a device's peaks and kernel speeds, in a file for ``--hardware``."""

from argparse import ArgumentParser, Namespace

from ..hardware.devices import Peaks
from ..results import units
from ..results.writing import check_writable
from .console import Console
from .progress import progress

PURPOSE = "benchmark this machine's GPU or CPU, and save the result for --hardware"


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("-o", "--output", required=True, metavar="FILE", help="the .json file to write")
    add("--device", help="a torch device, such as cuda:1 (default: the accelerator, or the CPU)")


def main(options: Namespace, console: Console) -> int:
    if not options.output.lower().endswith(".json"):
        raise ValueError(f"--hardware reads a .json file, so {options.output!r} needs that suffix")
    check_writable(options.output)
    with progress("measuring"):
        peaks = Peaks.measure(options.device)
    peaks.save(options.output)
    rates = ", ".join(f"{name} {units.rate(rate)}" for name, rate in peaks.rates.items())
    console.out.write(f"{peaks.name}: {rates}; {units.count(peaks.bandwidth or 0)}B/s\n")
    return 0
