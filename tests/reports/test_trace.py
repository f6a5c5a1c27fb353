import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import samples
from helpers import SQUARE, Custom, batch, run, square

import patchprof


def events_of(p, folder):
    p.save(folder / "p.trace.json")
    return json.loads((folder / "p.trace.json").read_text())["traceEvents"]


def test_calls_nest_by_thread_and_carry_their_flops(tmp_path):
    def body(module, x):
        with ThreadPoolExecutor(1, "worker") as pool:
            return module.near(pool.submit(module.far, x).result())

    model = Custom(body, near=square(), far=square())
    with patchprof.profile(model, trace=True) as p:
        model(batch())
    events = events_of(p, tmp_path)
    threads = {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
    root, far, near = (e for e in events if e["ph"] == "X")
    assert (root["name"], far["name"], near["name"]) == ("Custom", "far", "near")
    assert root["tid"] == near["tid"] and threads[far["tid"]] == "worker_0"
    assert near["args"]["flops"] == far["args"]["flops"] == 2 * SQUARE
    assert root["ts"] <= near["ts"] <= near["ts"] + near["dur"] <= root["ts"] + root["dur"]


def test_a_trace_is_opt_in_and_capped(tmp_path):
    with pytest.raises(ValueError, match="trace=True"):
        events_of(run(square(), batch()), tmp_path)
    p = samples.step(samples.Transformer(), trace=5)
    assert sum(event["ph"] == "X" for event in events_of(p, tmp_path)) == 5
    assert "cap of 5" in str(p)
