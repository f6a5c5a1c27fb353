"""Runs one entry of torch's operator database with and without the profiler."""

import contextlib
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch.utils._pytree import tree_leaves

import patchprof


@dataclass
class Outcome:
    samples: int = 0
    flops: int = 0
    faults: list = field(default_factory=list)
    uncounted: dict = field(default_factory=dict)


def float_operators():
    # Importing the database freezes torch.backends' flags for the whole process.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]


def _samples(op, backward, limit):
    torch.manual_seed(0)
    return list(islice(op.sample_inputs("cpu", torch.float32, requires_grad=backward), limit))


def _run(op, sample, backward):
    torch.manual_seed(0)
    results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
    inputs = tree_leaves((sample.input, sample.args, sample.kwargs))
    inputs, outputs = (
        [x for x in values if torch.is_tensor(x) and x.requires_grad]
        for values in (inputs, results)
    )
    if backward and inputs and outputs:
        ones = [torch.ones_like(output) for output in outputs]
        results += torch.autograd.grad(outputs, inputs, ones, allow_unused=True)
    return results


def check_operator(op, backward=False, limit=None):
    outcome, backward = Outcome(), backward and op.supports_autograd
    is_repeatable = not getattr(op, "has_nondeterministic_output", False) and "empty" not in op.name
    for plain, twin in zip(
        _samples(op, backward, limit), _samples(op, backward, limit), strict=True
    ):
        expected = None
        with contextlib.suppress(Exception):  # a sample that this build of torch cannot run
            expected = _run(op, plain, backward)
        if expected is None:
            continue
        outcome.samples += 1
        try:
            with patchprof.profile() as p:
                actual = _run(op, twin, backward)
            if is_repeatable:
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        except Exception as error:
            outcome.faults.append(" ".join(f"{type(error).__name__}: {error}".split())[:200])
        outcome.flops += p.flops()
        outcome.uncounted |= {name: p.operators[name].reason for name in p.uncounted}
    return outcome
