import itertools
import threading

import pytest
import torch
from helpers import SQUARE, Custom, batch, run, square
from torch import nn

import patchprof
from patchprof.capture import clock, recorder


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
    def __init__(self, time):
        self.time, self.at = time, time.now

    def query(self):
        return True

    def synchronize(self):
        self.time.waits += 1

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)


@pytest.fixture(params=["host", "device"])
def time(request, monkeypatch):
    fake = FakeTime()
    if request.param == "host":
        monkeypatch.setattr(clock, "perf_counter", lambda: fake.now)
        monkeypatch.setattr(clock, "overhead", clock.Overhead())
        clock.overhead.unit = clock.overhead.scale = 0  # so that nothing is charged
    else:
        monkeypatch.setattr(
            recorder, "clock_for", lambda _: clock.DeviceClock(lambda: FakeEvent(fake))
        )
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


def test_overhead_is_taken_out_and_time_never_runs_backwards(monkeypatch):
    monkeypatch.setattr(clock, "perf_counter", itertools.count(0, 10).__next__)
    monkeypatch.setattr(clock, "overhead", clock.Overhead())
    host, readings = clock.HostClock(), []
    for charge in (4, 25, 0, 0):
        clock.overhead.seconds += charge
        readings.append(host.now())
    assert readings == [6, 6, 6, 11]


def test_events_that_the_device_has_passed_are_not_kept():
    time, slot = FakeTime(), type("Slot", (), {"seconds": 0.0})()
    device = clock.DeviceClock(lambda: FakeEvent(time))
    for _ in range(3 * device.MOST_PENDING):
        start = device.now()
        time.now += 1
        device.add(slot, start, device.now())
    assert len(device.pending) == device.MOST_PENDING
    device.settle()
    assert slot.seconds == 3 * device.MOST_PENDING


@pytest.mark.cuda
def test_on_a_gpu_the_time_is_the_devices_and_nothing_waits():
    model = nn.Sequential(Custom(lambda m, x: (torch.cuda._sleep(10**8), x)[1]), square()).cuda()
    x = batch().cuda()
    model(x).sum().backward()
    with patchprof.profile(model, strict=True) as p:
        y = model(x)
        assert not torch.cuda.current_stream().query()
        y.sum().backward()
    assert p.seconds("0") > 10 * p.seconds("1", phase="forward") > 0
    assert p.macs("1", phase="backward") == SQUARE


def test_calibration_waits_until_nobody_could_notice_it(monkeypatch):
    monkeypatch.setattr(clock.overhead, "is_calibrated", False)
    seen, state = [], torch.get_rng_state()
    with nn.modules.module.register_module_forward_pre_hook(lambda m, args: seen.append(m)):
        run(lambda: None)
    assert not (seen or clock.overhead.is_calibrated)
    assert len(run(lambda: None).modules) == 1
    assert clock.overhead.is_calibrated and torch.equal(state, torch.get_rng_state())
