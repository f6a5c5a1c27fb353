"""Counts, times, memory, graphs and Triton on a real GPU."""

import subprocess
import sys
from time import perf_counter

import pytest
import torch
from helpers import SQUARE, Custom, batch, square
from torch import nn
from torch.utils.checkpoint import checkpoint

import patchprof

pytestmark = pytest.mark.cuda
MIB = 2**20


def llama(**options):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=2)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, use_cache=False, **options)
    return transformers.LlamaForCausalLM(config), torch.randint(512, (2, 64))


def vision(name, size=64):
    return pytest.importorskip("torchvision").models.get_model(name), torch.randn(2, 3, size, size)


def bert():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(num_hidden_layers=2, attention_probs_dropout_prob=0)
    return transformers.BertForMaskedLM(config), torch.randint(512, (2, 64))


def checkpointed_llama(reentrant):
    model, x = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model, x


def train(model, x, optimizer=None):
    out = model(x)
    getattr(out, "logits", out).float().square().mean().backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()


def macs_by_place(p):
    places = ((row.name, work) for row in p for work in row.work if work.macs)
    return {(name, work.phase): p.macs(name, phase=work.phase) for name, work in places}


MODELS = {
    "llama": llama,
    "eager": lambda: llama(attn_implementation="eager"),
    "reentrant": lambda: checkpointed_llama(True),
    "bert": bert,
    "resnet": lambda: vision("resnet18"),
    "mobilenet": lambda: vision("mobilenet_v3_small"),
    "swin": lambda: vision("swin_t"),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mixed", [False, True])
def test_counts_equal_the_cpus(name, mixed):
    (model, x), found = MODELS[name](), []
    for device in ("cpu", "cuda"):
        model, x = model.to(device), x.to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        precision = torch.autocast("cuda", torch.bfloat16, enabled=mixed and device == "cuda")
        with patchprof.profile(model, strict=True) as p, precision:
            train(model, x, optimizer)
        found.append(macs_by_place(p))
        assert not p.notes
    assert found[0] == found[1]
    assert p.device.startswith(torch.cuda.get_device_name()) and list(p.devices) == ["cuda:0"]


def test_training_is_bit_for_bit_the_same():
    def trained():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.GELU(), nn.LayerNorm(64)).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            checkpoint(model, torch.randn(8, 64).cuda(), use_reentrant=False).prod(
                1
            ).sum().backward()
            optimizer.step()
        return [*model.parameters(), torch.cuda.get_rng_state().cuda()]

    with patchprof.profile(memory=True, strict=True):
        profiled = trained()
    assert all(map(torch.equal, profiled, trained()))


def test_double_backward_and_a_formula_on_the_devices_thread():
    model, x = nn.Sequential(square(), square()).cuda(), batch().cuda().requires_grad_()
    with patchprof.profile(model) as p:
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert [p.macs(name, phase="backward") / SQUARE for name in "01"] == [1 + 2, 1 + 1]


def synchronised(run):
    torch.cuda.synchronize()
    started = perf_counter()
    run()
    torch.cuda.synchronize()
    return perf_counter() - started


def heavy():
    layers = (nn.Linear(4096, 4096 * n, bias=False, device="cuda") for n in (1, 4))
    return nn.Sequential(*layers), torch.randn(8192, 4096, device="cuda")


def test_times_agree_with_a_synchronised_timer_and_nothing_waits():
    model, x = heavy()
    train(model, x)
    with patchprof.profile(model):  # a process's first profile is the slowest
        train(model, x)
    bare = [synchronised(lambda layer=layer: layer(x)) for layer in model]
    whole = synchronised(lambda: train(model, x))
    with patchprof.profile(model, strict=True) as p:
        train(model, x)
        assert not torch.cuda.current_stream().query()
    got = [p.seconds(name, phase="forward") for name in "01"]
    print("profiled", got, p.seconds(), "synchronised", bare, whole)
    assert [*got, p.seconds()] == pytest.approx([*bare, whole], rel=0.1)
    assert p.seconds("1", phase="backward") == pytest.approx(2 * bare[1], rel=0.15)


def test_a_script_that_starts_cuda_itself_gets_run_times(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "class Slow(torch.nn.Module):\n"
        "    def forward(self, x): torch.cuda._sleep(10**9); return x + 1\n"
        "model = torch.nn.Sequential(Slow(), torch.nn.Linear(8, 8)).cuda()\n"
        "model(torch.ones(2, 8).cuda())\n"
    )
    command = ["-m", "patchprof", "run", "-o", tmp_path / "p.json", tmp_path / "script.py"]
    subprocess.run([sys.executable, *command], check=True)
    slept = synchronised(lambda: torch.cuda._sleep(10**9))
    assert patchprof.load(tmp_path / "p.json").seconds("0") > 0.8 * slept


def test_an_offloaded_model_gets_run_times():
    layer, x = nn.Linear(8, 8), batch()
    slow = Custom(lambda m, x: (y := x.cuda() * 2, torch.cuda._sleep(10**8), y)[0])
    model = nn.Sequential(layer, slow)
    model(x)
    slept = synchronised(lambda: torch.cuda._sleep(10**8))
    with patchprof.profile(model) as p:
        model(x)
    assert p.seconds("1") == pytest.approx(slept, rel=0.2)


@pytest.mark.parametrize("name", ["llama", "reentrant", "bert", "resnet"])
def test_the_peak_agrees_with_the_allocator(name):
    model, x = MODELS[name]()
    others = torch.cuda.memory_allocated()
    model, x = model.cuda(), x.cuda().repeat(32, *[1] * (x.dim() - 1))
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, x, optimizer)
    held = [
        *model.state_dict().values(),
        x,
        *(t for s in optimizer.state.values() for t in s.values()),
    ]
    sizes = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in held if t.is_cuda
    }
    others = torch.cuda.memory_allocated() - sum(sizes.values())  # such as cuBLAS's workspaces
    torch.cuda.reset_peak_memory_stats()
    with patchprof.profile(model, memory=True) as p:
        train(model, x, optimizer)
    theirs = torch.cuda.max_memory_allocated()
    print(name, "ours", p.peak_bytes / MIB, "allocator", (theirs - others) / MIB, p.notes)
    assert p.allocator_peak_bytes == theirs and p.peak_bytes_by_device["cuda:0"] == p.peak_bytes
    assert p.peak_bytes == pytest.approx(theirs - others, rel=0.25 if name == "resnet" else 0.03)
    with patchprof.profile(model, memory=True) as small:
        model(x[:1])
    assert torch.cuda.max_memory_allocated() == theirs > small.allocator_peak_bytes > 0


def captured(model, x, step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, x)
    torch.cuda.current_stream().wait_stream(stream)
    model.zero_grad()
    with torch.cuda.graph(graph):
        step(model, x)
    return graph


@pytest.mark.parametrize("memory", [False, True])
def test_a_replay_is_counted_from_its_capture(memory):
    model, x = nn.Sequential(square(), nn.Dropout(), square()).cuda(), batch().cuda()
    with patchprof.profile(model, strict=True, memory=memory) as first:
        graph = captured(model, x, train)
        graph.replay()
    with patchprof.profile(model, strict=True) as later:
        for _ in range(3):
            graph.replay()
    assert (first.macs("0"), first.macs("2")) == (2 * 2 * SQUARE, 2 * 3 * SQUARE)  # and a warm-up
    assert (later.macs("0"), later.macs("2", phase="backward")) == (3 * 2 * SQUARE, 3 * 2 * SQUARE)


def test_a_replay_of_an_unseen_capture_is_listed():
    graph = captured(square().cuda(), batch().cuda(), train)
    with patchprof.profile() as p:
        graph.replay()
    assert p.uncounted == {"CUDAGraph.replay": 1}


def test_graphed_callables():
    model, x = nn.Sequential(square(), square()).cuda(), batch().cuda().requires_grad_()
    with patchprof.profile(model):
        graphed = torch.cuda.make_graphed_callables(model, (x,))
    with patchprof.profile(model, strict=True) as p:
        graphed(x).sum().backward()
    assert p.macs() == 6 * SQUARE


def test_triton_kernels_are_listed_or_priced():
    import triton_kernels

    model = nn.Sequential(square(), Custom(lambda m, x: triton_kernels.Double.apply(x))).cuda()
    x, name = batch().cuda(), "triton::triton_kernels.scale"
    with patchprof.profile(model) as p:
        train(model, x)
    assert p.uncounted == {name: 2}
    rules = {triton_kernels.tuned: lambda grid, source, target, count: count}
    p = patchprof.benchmark(lambda: train(model, x), model, rules=rules, runs=3)
    assert (p.flops("1", phase="forward"), p.flops("1", phase="backward")) == (24, 24)
    assert not p.uncounted and p.seconds(op=name) > 0


def test_compiled_flex_attention_warns_before_it_runs_unfused():
    from torch.nn.attention.flex_attention import flex_attention

    q = torch.randn(1, 8, 4096, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="unfused"), patchprof.profile(strict=True) as p:
        torch.compile(flex_attention)(q, q, q).sum().backward()
    assert p.macs() == 3 * 8 * 4096 * 4096 * 128


def test_a_benchmark_splits_the_devices_time():
    model, x = heavy()
    p = patchprof.benchmark(lambda: train(model, x), model, runs=5)
    bare = [synchronised(lambda layer=layer: layer(x)) for layer in model]
    print(p.report(), bare)
    assert p.seconds() == pytest.approx(synchronised(lambda: train(model, x)), rel=0.05)
    assert [p.seconds(name, phase="forward") for name in "01"] == pytest.approx(bare, rel=0.1)
    assert p.seconds(op="linear") == pytest.approx(sum(bare), rel=0.1)
    assert p.timing.idle_seconds < 0.1 * p.seconds()


def test_a_benchmark_of_a_tiny_model_finds_the_device_idle():
    model, x = llama()
    model, x = model.cuda(), x.cuda()
    p = patchprof.benchmark(lambda: train(model, x), model)
    print(p.report())
    assert p.timing.idle_seconds > 0.5 * p.seconds() and p.timing.tokens == 128


def test_compiled_code_is_timed_compiled():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024)).cuda()
    compiled, x = torch.compile(model, mode="reduce-overhead"), torch.randn(64, 1024, device="cuda")
    p = patchprof.benchmark(torch.no_grad()(lambda: compiled(x)), model)
    print(p.report())
    assert (p.macs(), p.uncounted, p.seconds("0")) == (2 * 64 * 1024**2, {}, None)
    assert p.seconds("") > 0


def test_what_the_allocator_holds_beside_the_block_is_given():
    model, x = nn.ReLU(), torch.ones(MIB, device="cuda")

    def untouched():
        with patchprof.profile(model, memory=True) as p:
            model(x)
        return p.at_peak.untouched_bytes

    before, leak = untouched(), torch.ones(64 * MIB // 4, device="cuda")
    assert untouched() - before == leak.nbytes


def test_a_real_out_of_memory_error_is_explained():
    whole = torch.cuda.get_device_properties(0).total_memory
    model = nn.Sequential(square(), Custom(lambda m, x: x.new_empty(whole))).cuda()
    with pytest.raises(torch.OutOfMemoryError), patchprof.profile(model, memory=True) as p:
        model(batch().cuda())
    assert p.coded_notes[0].code == "out_of_memory" and " in 1 at " in p.notes[0]
    assert sum(p.at_peak.by_use.values()) == p.peak_bytes


def test_only_reads_of_the_gpus_tensors_are_syncs():
    reads = Custom(lambda m, x: (x.sum().item(), x.tolist()))
    model = nn.Sequential(square(), reads, Custom(lambda m, x: torch.ones(1).item())).cuda()
    with patchprof.profile(model, memory=True) as p:
        model(batch().cuda())
    assert [sum(work.syncs for work in p[name].work) for name in "12"] == [2, 0]
