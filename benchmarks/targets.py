"""What the benchmarks share. Each prints its figures, and exits 1 if one misses its target."""

import argparse
import resource
from time import perf_counter


class Targets:
    def __init__(self):
        self.missed = 0

    def at_most(self, name, figure, limit):
        self.missed += figure > limit
        verdict = "MISSED" if figure > limit else "met"
        print(f"{name}: {figure:.3g} (at most {limit}: {verdict})", flush=True)

    def run(self, parts, description):
        """Runs the parts that the command line names, or else all. Returns the exit status."""
        by_name = {part.__name__: part for part in parts}
        parser = argparse.ArgumentParser(description=description.splitlines()[0])
        parser.add_argument("parts", nargs="*", metavar="|".join(by_name))
        for name in parser.parse_args().parts or by_name:
            by_name.get(name, lambda _, name=name: parser.error(f"no part is called {name}"))(self)
        return int(bool(self.missed))


def timed(run):
    started = perf_counter()
    run()
    return perf_counter() - started


def resident_mib():
    """Linux only."""
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 2**20
