"""Fit the curves of ``patchprof/hardware/fitted.py`` to files of measured kernel times.

    python benchmarks/fit_kernels.py gemm.csv attention.csv collectives.csv

Each file has the columns ``gpu``, a name that ``--hardware`` takes, and ``us``, the microseconds of
one kernel without the host's time. Its other columns say what it holds:

matmuls      dtype (bf16, fp32 or fp8), m, n, k. An fp8 time includes converting the input.
attention    batch, q_len, kv_len, heads, kv_heads, head_dim. In bf16; causal if q_len is over 1.
collectives  op, ranks, bytes (the whole buffer), and optionally ranks_per_host and library.
             Any library but nccl is taken for a server's own all-reduce.

Each curve is printed with its median and 90th percentile error on rows that a fit has not seen:
each half of the rows is predicted from the other. The last lines give the 10th and 90th percentiles
of the measured time over the predicted one, from which ``hardware/errors.py`` takes its ranges.
"""

import argparse
import csv
from collections import defaultdict
from itertools import product

import numpy

from patchprof.hardware import curves, devices
from patchprof.hardware.curves import Curve, Link
from patchprof.hardware.regression import fit
from patchprof.hardware.routes import route
from patchprof.rules.alignment import tiling

KINDS = {"bf16": curves.MATMUL, "fp32": curves.FP32_MATMUL, "fp8": curves.FP8_MATMUL}
WIDTHS = {"bf16": 2, "fp32": 4, "fp8": 1}
KERNEL_BOUNDS = [(1e-7, 1e-3), (0.01, 1), (0.01, 1), (1, 4)]
# Most of a ring's hops are inside a host, so a few ranks between hosts must not set their cost.
LINK_BOUNDS = [(1e-6, 1e-4), (7e-7, 2e-6), (0.05, 1), (0.5, 1)]
SERVER_BOUNDS = [(1e-6, 1e-4), (1e-8, 2e-6), (0.05, 1), (0.5, 1)]  # it is no ring
CONVERSION = Curve(2.5e-6, 1, 0.85, 2)  # of an fp8 matmul's input, which a sizing counts apart


def matmul(row):
    m, n, k, width = int(row["m"]), int(row["n"]), int(row["k"]), WIDTHS[row["dtype"]]
    peaks = devices.peaks_at(row["gpu"], {row["dtype"]: 1})
    moved = width * (m * k + k * n) + max(width, 2) * m * n
    converting = CONVERSION.seconds(0, 3 * m * k / peaks.bandwidth)
    sizes = 2 * m * n * k / peaks.flops, moved / peaks.bandwidth, converting * (width == 1)
    return KINDS[row["dtype"]], sizes


def attention(row):
    names = "batch", "q_len", "kv_len", "heads", "kv_heads", "head_dim"
    batch, queries, keys, heads, kv_heads, width = (int(row[name]) for name in names)
    peaks = devices.peaks_at(row["gpu"], {"bf16": 1})
    pairs = queries * keys - queries * (queries - 1) / 2
    moved = 4 * batch * width * (heads * queries + kv_heads * keys)
    flops = 4 * batch * heads * width * pairs * tiling(heads // kv_heads, queries, keys, width)
    sizes = flops / peaks.flops, moved / peaks.bandwidth, 0
    return curves.ATTENTION if queries > 1 else curves.DECODING, sizes


def collective(row):
    if row["op"] == "all_to_all":  # it takes the rings' curve
        return None, ()
    peaks, ranks = devices.peaks_at(row["gpu"], {"fp16": 1}), int(row["ranks"])
    on_a_host = int(float(row.get("ranks_per_host") or ranks))
    op = "c10d::" + row["op"].removesuffix("_recv")
    kind, hops, sending = route(op, int(row["bytes"]), ranks, on_a_host, peaks)
    if row.get("library", "nccl") != "nccl":
        kind = curves.SERVER_NVLINK if kind == curves.NVLINK else None
    return kind, (1, hops, sending)


def kernel_seconds(figures, sizes):
    return Curve(*figures).seconds(*sizes[:2]) + sizes[2]


def link_seconds(figures, sizes):
    return Link(*figures).seconds(*sizes)


def fitted(kind, rows):
    """The figures, and the errors on unseen rows. A row is its sizes, then its seconds."""
    is_kernel = kind in curves.KERNELS
    predict, bounds = (kernel_seconds, KERNEL_BOUNDS) if is_kernel else (link_seconds, LINK_BOUNDS)
    bounds = SERVER_BOUNDS if kind == curves.SERVER_NVLINK else bounds

    def fit_to(some):
        return fit(lambda *figures: predict(figures, some.T[:-1]), some.T[-1], bounds)

    rows = numpy.random.default_rng(0).permutation(rows)
    halves = rows[::2], rows[1::2]
    errors = [
        predict(fit_to(seen), unseen.T[:-1]) / unseen.T[-1] - 1
        for seen, unseen in (halves, halves[::-1])
    ]
    figures = [float(f"{figure:.2g}") for figure in fit_to(rows)]
    return (Curve if is_kernel else Link)(*figures), numpy.concatenate(errors)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+")
    groups = defaultdict(list)
    for path in parser.parse_args().files:
        with open(path, newline="", encoding="utf-8-sig") as file:
            for row in csv.DictReader(file):
                read = matmul if "m" in row else attention if "q_len" in row else collective
                kind, sizes = read(row)
                if kind:
                    groups[row["gpu"], kind].append((*sizes, float(row["us"]) * 1e-6))
    found, own, borrowed = {}, [], []
    for (gpu, kind), rows in sorted(groups.items()):
        curve, errors = found[gpu, kind] = fitted(kind, rows)
        median, tail = numpy.quantile(abs(errors), [0.5, 0.9])
        figures = f"{type(curve).__name__}{tuple(curve)}"
        print(f"{gpu:16}{kind:24}{figures:38}{median:4.0%}{tail:5.0%} of {len(rows)}")
    for ((gpu, kind), (_, errors)), ((other, its_kind), (curve, _)) in product(
        found.items(), repeat=2
    ):
        if kind == its_kind and kind in (curves.MATMUL, curves.ATTENTION, curves.DECODING):
            *sizes, seconds = numpy.array(groups[gpu, kind]).T
            if other == gpu:
                own += list(1 / (1 + errors))
            else:
                borrowed.append(numpy.median(seconds / kernel_seconds(curve, sizes)))
    for name, ratios in (("a kernel", own), ("a GPU's kernels by another's curve", borrowed)):
        if ratios:
            print(f"{name}: {numpy.quantile(ratios, [0.1, 0.9]).round(2)}")


if __name__ == "__main__":
    main()
