"""Profiles built from records, so that a test knows each time and shape in advance."""

from patchprof import Peaks, Profile
from patchprof.results.records import Operator, Row, Timing, Work

OPERATORS = {"linear": Operator("matmul", True), "relu": Operator("activation", True)}


def profile_of(*rows, **fields):
    plain = dict(torch_version="2", device="cpu", timed=True, peak_bytes=None, rank=None)
    empty = dict(operators=OPERATORS, calls=(), spans=(), notes=())
    return Profile(modules=rows, **plain | empty | fields)


def row(name, seconds, *work, type="Net", role="module", **fields):
    depth = int(role == "module" and name != "")
    return Row(name, type, role, depth, 1, {"forward": seconds}, work, (), **fields)


def linear(macs, moved=0, **fields):
    return Work("forward", "linear", 1, macs, 2 * macs, moved, 0, "float32", **fields)


def benchmarked():
    """At 1 GFLOP/s and 1 GB/s, ``layer`` needs 2 ms and takes 3; ``act`` needs 1 and takes 6."""
    relu = Work("forward", "relu", 1, 0, 1000, 10**6, 0, "float32", seconds=0.005)
    p = profile_of(
        row("", 0.0095),
        row("layer", 0.003, linear(10**6, 10**5, seconds=0.0025), type="Linear"),
        row("act", 0.006, relu, type="ReLU"),
        timing=Timing(0.0095, 0.009, 0.01, 20, 30),
    )
    return p, Peaks(1e9, 1e9)


def attending(masked_macs):
    """Attention does 2,000 FLOPs, less two for each masked MAC, and moves 1,500 bytes."""
    work = linear(1000, 1500, masked_macs=masked_macs)._replace(op="attention")
    operators = {"attention": Operator("attention", True)}
    return profile_of(row("", 0.0), row("attention", 0.0, work), operators=operators, timed=False)


def summarized():
    shapes = dict(input_shapes=((3, 8),), output_shapes=((3, 4),))
    return profile_of(
        row("", 0.1, **shapes), row("layer", 0.1, linear(96), **shapes), kind="summary"
    )


def scoped():
    """The model does 300 MACs in 3 s within ``prefill``, and 100 in 1 s after it."""
    within = {"prefill": {"forward": 3.0}}
    return profile_of(
        row("", 4.0, seconds_within=within),
        row("layer", 4.0, linear(300, within=("prefill",)), linear(100), seconds_within=within),
        row(
            "prefill", 0.5, type="scope", role="scope", seconds_within={"prefill": {"forward": 0.5}}
        ),
    )
