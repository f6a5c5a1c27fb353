"""Every float32 sample of torch's operator database, run with and without the profiler.

Reports crashes, changed results and the operators that go uncounted. Exits 1 on either of the first
two, or if under 98% of operators are priced or known to be free.

    python benchmarks/operators.py [--backward] [NAME ...]
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from opinfo import check_operator, float_operators


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--backward", action="store_true", help="run each backward pass too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    operators = [op for op in float_operators() if not options.names or op.name in options.names]
    totals, free = Counter(), []
    for op in operators:
        outcome = check_operator(op, backward=options.backward)
        totals.update(
            samples=outcome.samples,
            faults=bool(outcome.faults),
            uncounted=bool(outcome.uncounted),
        )
        for line in [*outcome.faults[:1], *outcome.uncounted.items()]:
            print(f"{op.full_name}: {line}", flush=True)
        if not (outcome.flops or outcome.uncounted):
            free.append(op.full_name)
    print("Free:", *free)
    known = 1 - totals["uncounted"] / len(operators)
    print(
        f"{len(operators)} operators, {totals['samples']} samples: {totals['faults']} crashed or"
        f" changed, {totals['uncounted']} uncounted, {len(free)} free;"
        f" {known:.1%} priced or free"
    )
    return bool(totals["faults"]) or known < 0.98


if __name__ == "__main__":
    sys.exit(main())
