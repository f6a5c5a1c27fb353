import gc
import threading
from contextlib import ExitStack
from time import sleep

import pytest
import torch
from helpers import Custom, batch, run, square
from torch import nn

import patchprof
from patchprof.capture import clocks, overhead, recorder, recording, threads
from patchprof.rules.variants import variant_of


class FakeTime:
    """Moves only when a module spends time."""

    def __init__(self):
        self.now, self.waits = 0.0, 0

    def spending(self, seconds, *children):
        def body(module, x):
            self.now += seconds
            for child in children:
                x = child(x)
            return x

        return Custom(body, **{f"c{n}": child for n, child in enumerate(children)})


class FakeEvent:
    """As torch documents them: a time can be read only between two that are complete."""

    def __init__(self, time):
        self.time, self.at, self.is_complete = time, time.now, False

    def query(self):
        return True

    def synchronize(self):
        self.time.waits += 1
        self.is_complete = True

    def elapsed_time(self, end):
        assert self.is_complete and end.is_complete
        return 1000 * (end.at - self.at)


def on_a_device(monkeypatch, fake, host):
    """The model seems to be on a device whose events read `fake`, while the host reads `host`."""
    monkeypatch.setattr(overhead.Costs, "each", [])
    monkeypatch.setattr(clocks, "perf_counter", host)
    monkeypatch.setattr(clocks, "record_event", lambda device: FakeEvent(fake))
    monkeypatch.setattr(recorder, "_is_on_cpu", lambda recording: False)
    monkeypatch.setattr(recorder.compat, "accelerators_in_use", lambda: [torch.device("cuda:0")])


@pytest.fixture(params=["host", "device"])
def time(request, monkeypatch):
    fake = FakeTime()
    monkeypatch.setattr(overhead.Costs, "each", [])  # so that nothing is charged
    for reader in (clocks, recording, threads):
        monkeypatch.setattr(reader, "perf_counter", lambda: fake.now)
    if request.param == "device":
        on_a_device(monkeypatch, fake, lambda: fake.now)
    return fake


def test_a_parent_includes_its_children_and_a_shared_one_is_not_counted_twice(time):
    shared = time.spending(1)
    model = nn.Sequential(time.spending(2, shared), time.spending(4, shared))
    with patchprof.profile(model) as p:
        model(batch())
        time.now += 16
        assert time.waits == 0
    names = "", "0", "0.c0", "1", "1.c0", "(outside)", None
    assert [p.seconds(name) for name in names] == [8, 3, 1, 5, 1, 16, 24]


def test_recursion_is_not_counted_twice(time):
    inner = time.spending(1)
    model = Custom(lambda m, x, n: m(m.inner(x), n - 1) if n else x, inner=inner)
    with patchprof.profile(model) as p:
        model(batch(), 3)
    assert p.seconds("") == 3


def test_threads_that_overlap_share_their_time(time):
    meet = threading.Barrier(2, action=lambda: setattr(time, "now", time.now + 5), timeout=30)
    model = Custom(lambda m: meet.wait())
    with patchprof.profile(model) as p:
        other = threading.Thread(target=model)
        other.start()
        model()
        other.join()
    assert (p.seconds(""), p[""].calls) == (5, 2)


def test_idle_time_after_an_interrupt_is_not_the_modules(time):
    def interrupt(module, x):
        raise KeyboardInterrupt

    model = time.spending(1, Custom(interrupt))
    with patchprof.profile(model) as p:
        with pytest.raises(KeyboardInterrupt):
            model(batch())
        time.now += 100
    assert p.seconds("") == 1


def test_backward_time_goes_to_the_module_whose_kernel_ran(time):
    @torch.library.custom_op(f"clock::slow_{id(time)}", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        time.now += 7
        return x.clone()

    slow.register_autograd(lambda ctx, grad: slow(grad))
    model = nn.Sequential(square(), Custom(lambda m, x: slow(x)), square())
    with patchprof.profile(model) as p:
        model(batch()).sum().backward()
    assert [p.seconds(name, phase="backward") for name in "012"] == [0, 7, 0]


@pytest.mark.parametrize(("cost", "seconds"), [(1, [16 - 5, 10 - 1, 6 - 1]), (8, [2, 2, 6 / 64])])
def test_overhead_is_taken_out_and_time_never_runs_backwards(monkeypatch, cost, seconds):
    time = FakeTime()
    monkeypatch.setattr(clocks, "perf_counter", lambda: time.now)
    monkeypatch.setattr(overhead, "pace", lambda recording: 1.0)
    monkeypatch.setattr(overhead.Costs, "each", [float(cost)])  # an interval; operators are free
    model = nn.Sequential(time.spending(10), time.spending(6))  # its own time has three intervals
    p = run(model, batch())
    assert [p.seconds(name) for name in ("", "0", "1")] == seconds


@pytest.mark.parametrize("pace", [0.25, 4])
def test_overhead_is_taken_out_at_the_pace_of_the_run_and_not_of_calibration(monkeypatch, pace):
    time = FakeTime()

    def read():
        time.now += pace
        return time.now

    for reader in (clocks, recording):
        monkeypatch.setattr(reader, "perf_counter", read)
    # Each interval holds one reading of the clock, and so does each operator's first call.
    monkeypatch.setattr(overhead.Costs, "each", [1.0, 1.0])
    monkeypatch.setattr(overhead.Costs, "usual_pace", 1.0)
    model = nn.Sequential(*(nn.Sequential(time.spending(100), nn.ReLU()) for _ in range(40)))
    p = run(model, batch())
    assert (p.seconds(""), p.seconds("7")) == (4000, 100)


@pytest.mark.parametrize("time", ["host"], indirect=True)  # a device may be working meanwhile
def test_the_first_look_at_an_operator_is_not_the_modules_time(time, monkeypatch):
    def slow_variant(*args):
        time.now += 50
        return variant_of(*args)

    monkeypatch.setattr(recording, "variant_of", slow_variant)
    assert run(time.spending(1, square()), batch()).seconds("") == 1
    assert time.now == 51


@pytest.mark.parametrize("time", ["host"], indirect=True)
@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_collection_that_our_sums_bring_on_is_no_modules_time(time, is_enabled):
    def pause(phase, info):
        time.now += 1

    model, x = nn.Sequential(*(nn.ReLU() for _ in range(2 * gc.get_threshold()[0]))), batch()
    with patchprof.profile(model) as p, ExitStack() as undo:
        gc.collect(0)
        gc.callbacks.append(pause)
        undo.callback(gc.callbacks.remove, pause)
        undo.callback(gc.enable)
        if not is_enabled:
            gc.disable()
        model(x)
    assert not p.seconds("")
    assert (time.now > 0) == is_enabled


def test_one_threads_overhead_is_not_taken_from_anothers_time():
    model = nn.Sequential(
        Custom(lambda m: sleep(0.2)), nn.Sequential(*(nn.ReLU() for _ in range(99)))
    )
    done = threading.Event()

    def serve():
        while not done.is_set():
            model[1](batch())

    with patchprof.profile(model) as p:
        (server := threading.Thread(target=serve)).start()
        model[0]()
        done.set()
        server.join()
    assert p.seconds("0") > 0.19


def test_time_is_the_devices_where_it_runs_behind_the_host(monkeypatch):
    device = FakeTime()
    on_a_device(monkeypatch, device, host=lambda: 0.0)  # which only launches, and takes no time
    model = nn.Sequential(device.spending(2), device.spending(4))
    with patchprof.profile(model) as p:
        model(batch())
        assert device.waits == 0
    assert [p.seconds(name) for name in ("", "0", "1")] == [6, 2, 4]


def test_events_that_the_device_has_passed_are_not_kept(monkeypatch):
    device = FakeTime()
    on_a_device(monkeypatch, device, host=lambda: 0.0)
    monkeypatch.setattr(clocks, "MOST_PENDING", 50)
    model = device.spending(1)
    with patchprof.profile(model) as p:
        for _ in range(3 * 50):
            model(None)
        assert len(threads.local.state.stacks[0].timeline._marks) == 50
    assert p.seconds("") == 3 * 50


def test_calibration_waits_until_nobody_could_notice_it(monkeypatch):
    monkeypatch.setattr(overhead.Costs, "each", None)
    seen, state = [], torch.get_rng_state()
    with nn.modules.module.register_module_forward_pre_hook(lambda m, args: seen.append(m)):
        run(lambda: None)
    assert not (seen or overhead.Costs.each)
    assert len(run(lambda: None).modules) == 1
    assert overhead.Costs.each and torch.equal(state, torch.get_rng_state())
