import csv
import math

import pytest

import patchprof
from patchprof import Peaks
from patchprof.cli.main import main
from patchprof.sizing.limits import MOST_TOKENS

pytest.importorskip("transformers")

import transformers
from architectures import PUBLISHED

MIB = 2**20
BETWEEN_STEPS = 0.4e-3  # seconds
READING = Peaks(1e30, 1e6, 2**40, link=1e30, network=1e30)  # only memory traffic takes time
EXACT = dict(matmul=1, attention=1, memory=1, link=1, hop=0)


def gpu(memory):
    return Peaks(1e12, 1e11, memory, "small GPU", link=1e10, network=1e9)


def serve(model, **options):
    return patchprof.plan(model, decode=True, **options).rows()[0]


def bytes_read(model, **options):
    row = serve(model, hardware=READING, efficiencies=EXACT, **options)
    return (row["seconds"] - BETWEEN_STEPS) * 1e6


def test_serving(spec, tmp_path, capsys):
    """A token's cache is a key and a value, of 2 heads of 8 in 2 layers, at 2 bytes."""
    model, path = spec("llama"), tmp_path / "plan.csv"
    hardware = "--peak-flops 1T --bandwidth 100G --capacity 2MiB --link 10G"
    assert main(f"plan {model} --decode --gpus 4 --seq 256 {hardware} -o {path}".split()) == 0
    assert "vllm serve" in capsys.readouterr().out
    rows = {int(row["tp"]): row for row in csv.DictReader(path.read_text().splitlines())}
    cache, whole = 256 * 2 * 2 * 8 * 2 * 2, rows[1]
    caches = {tp: int(row["cache_bytes"]) for tp, row in rows.items()}
    assert caches == {1: cache, 2: cache // 2, 4: cache // 2}  # 4 GPUs have copies of 2 heads
    batch, weights = int(whole["batch"]), int(whole["weight_bytes"])
    assert int(whole["sequences"]) == 4 * batch > 0
    assert weights + batch * cache < int(whole["peak_bytes"]) <= 0.95 * 2 * MIB / 1.1
    assert float(whole["tokens_per_second"]) == pytest.approx(4 * batch / float(whole["seconds"]))


@pytest.mark.parametrize("model, changes", [("llama", {}), ("gemma2", dict(sliding_window=8))])
def test_a_short_copy_gives_the_whole_models_weights_and_cache(spec, model, changes):
    model = spec(model, num_hidden_layers=11, **changes)
    row = serve(model, hardware="H100", seq=24, output=8, dtype="bf16")
    sized = patchprof.size(model, decode=True, seq=32, dtype="bf16")
    assert row["cache_bytes"] == sized.generation.kv_cache_bytes
    assert row["weight_bytes"] == sized.memory().trainable + sized.memory().buffers


@pytest.mark.parametrize("quantize, batch", [(None, 7), ("nf4", 1), ("nf4", 100)])
def test_a_token_takes_as_long_as_sizing_its_batch_says(spec, quantize, batch):
    """The cache is too short for its copy to matter."""
    model = spec("llama", hidden_size=1024, intermediate_size=4096, num_hidden_layers=5)
    options = dict(seq=2, dtype="bf16", quantize=quantize)
    sized = patchprof.size(model, decode=True, batch=batch, compile=True, **options)
    assert bytes_read(model, concurrency=batch, **options) == pytest.approx(
        sized.bytes_moved(), rel=0.01
    )


def test_an_fp8_cache_halves_what_is_held_and_read(spec):
    model, cache = spec("llama"), 2**16 * 2 * 2 * 8 * 2 * 2
    options = dict(seq=2**16, concurrency=1)
    assert serve(model, hardware="H100", cache_dtype="fp8", **options)["cache_bytes"] == cache // 2
    assert bytes_read(model, **options) == pytest.approx(cache, rel=0.01)
    assert bytes_read(model, cache_dtype="fp8", **options) == pytest.approx(cache / 2, rel=0.02)


@pytest.mark.parametrize("tp", [1, 4])
def test_latent_attention_reads_its_cache_once_on_every_rank(spec, tp):
    settings = transformers.DeepseekV3Config(num_hidden_layers=1, vocab_size=256)
    model, options = spec(settings), dict(concurrency=64, tp=tp)
    assert serve(model, hardware="H100", seq=1024, **options)["cache_bytes"] == 1024 * 576 * 2
    short, long = (bytes_read(model, seq=seq, **options) for seq in (1024, 2048))
    assert long - short == pytest.approx(64 * 1024 * 576 * 2, rel=0.01)


@pytest.mark.parametrize("batch, tp", [(1, 1), (4, 1), (4, 2)])
def test_only_the_chosen_experts_are_read(spec, batch, tp):
    """Each token chooses 2 of 16 at random, in each of 2 layers."""
    model = spec("qwen3_moe", num_experts=16, moe_intermediate_size=2**15, hidden_size=1024)
    experts, expert = 2 * 16 * (1 - (14 / 16) ** batch), 3 * 1024 * 2**15 * 2
    read = bytes_read(model, seq=2, concurrency=batch, tp=tp, ep=1)
    assert read == pytest.approx(experts * expert / tp, rel=0.02)
    assert bytes_read(model, seq=2, concurrency=batch, tp=2, ep=2) > experts * expert / 2 * 1.1


def test_attention_is_fused_whatever_the_models_own_code_does(spec):
    """4 heads of 1,024 x 1,024 scores would take 8 MiB."""
    model = spec("gpt_oss", num_hidden_layers=1)
    assert serve(model, hardware=gpu(4 * MIB), seq=1024)["fits"]
    plan = patchprof.plan(spec("bloom"), hardware=gpu(4 * MIB), seq=1024, decode=True)
    assert not plan.rows()[0]["fits"] and "attention's scores" in " ".join(plan.notes)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    PUBLISHED["llama-3-70b"].save_pretrained(folder := tmp_path_factory.mktemp("70b"))
    return f"hf:{folder}"


def test_a_token_waits_for_the_others_prefills(llama):
    options = dict(hardware="H200", tp=4, concurrency=33)
    alone = serve(llama, seq=2064, **options)
    row = serve(llama, seq=2000, output=128, **options)
    assert row["seconds"] - alone["seconds"] == pytest.approx(
        0.9 * 32 * row["first_token_seconds"] / 128
    )
    assert row["requests_per_second"] == pytest.approx(
        33 / (row["first_token_seconds"] + 128 * row["seconds"])
    )


def test_a_workload_gets_the_fewest_gpus_and_their_cost(llama):
    workload = dict(seq=2000, output=300, quantize="fp8", latency=0.05)
    plan = patchprof.plan(
        llama, decode=True, hardware=["H100", "B200"], price=[2.5, 9], rate=100, **workload
    )
    rows = plan.rows()
    assert {row["hardware"] for row in rows} == {"H100 SXM", "B200"}
    costs = [
        row["gpus"] * (9 if row["hardware"] == "B200" else 2.5) / 3600 / 30000 * 1e6 for row in rows
    ]
    assert [row["price_per_million_tokens"] for row in rows] == pytest.approx(sorted(costs))
    best = rows[0]
    one = serve(llama, hardware=best["hardware"], tp=best["tp"], **workload)
    assert best["seconds"] <= one["seconds"] <= 0.05
    assert best["gpus"] == best["tp"] * math.ceil(100 / one["requests_per_second"])
    assert (
        f"--tensor-parallel-size {best['tp']} " in plan.launch
        and "--quantization fp8" in plan.launch
    )


def test_where_nothing_serves_the_plan_says_why(llama):
    plan = patchprof.plan(llama, decode=True, hardware="H100", seq=2048)
    assert plan.notes[0] == (
        "Nothing fits. What would fit: 2 GPUs a replica (gpus=2, tp=2);"
        " or quantised weights (quantize='fp8')."
    )
    slow = patchprof.plan(llama, decode=True, hardware="H100", gpus=4, latency=0.001)
    assert slow.notes[0].startswith("No set-up is quick enough") and not slow.launch


def test_gpus_that_make_no_whole_replica_are_left_idle(llama):
    plan = patchprof.plan(llama, decode=True, hardware="H100", gpus=3, seq=2000, output=300)
    assert (plan.rows()[0]["gpus"], "1 left idle" in plan.notes[0]) == (2, True)
    with pytest.raises(ValueError, match="links of the given peaks are not known"):
        patchprof.plan(llama, decode=True, hardware=Peaks(1e15, 3e12, 80 * 2**30), gpus=4)


def test_more_sequences_are_served_than_one_sizing_can_take(spec):
    row = serve(spec("llama", num_hidden_layers=1), hardware=gpu(2**14 * MIB), seq=256)
    assert row["batch"] * 256 > MOST_TOKENS and row["fits"]


def test_an_old_gpu_in_a_comparison_does_not_change_anothers_dtype(spec):
    plan = patchprof.plan(spec("llama"), decode=True, hardware=["H100", "T4"], seq=16)
    assert plan.rows()[0]["hardware"] == "H100 SXM" and "--dtype bfloat16" in plan.launch
    assert "Add the tokens that a request generates" in plan.launch


def test_a_concurrency_that_the_rate_cannot_fill_is_pointed_out(spec):
    options = dict(decode=True, hardware="H100", seq=16, output=4, concurrency=64, rate=1)
    assert "only about 1 of those" in " ".join(
        str(patchprof.plan(spec("llama"), **options)).split()
    )


def test_spare_gpus_and_an_ep_that_vllm_lacks(spec):
    options = dict(decode=True, hardware="H100", seq=16, gpus=5, tp=4, ep=2)
    plan = patchprof.plan(spec("mixtral"), **options)
    assert plan.rows()[0]["gpus"] == 4 and "lacks this ep" in plan.launch
