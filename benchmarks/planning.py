"""The estimate beside published runs, or what plans cost: python benchmarks/planning.py [plans]"""

import resource
import subprocess
import sys
import tempfile
import time

import transformers

import patchprof

LLAMA_3 = dict(vocab_size=128256, num_key_value_heads=8, max_position_embeddings=8192)
LARGEST = dict(
    hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64
)
MODELS = {
    "Llama 3 8B": dict(intermediate_size=14336, **LLAMA_3),
    "Llama 3 70B": LARGEST | LLAMA_3,
    "Llama 2 13B": dict(
        hidden_size=5120, intermediate_size=13824, num_hidden_layers=40, num_attention_heads=40
    ),
    "Llama 2 70B": LARGEST | dict(num_key_value_heads=8),
}
# From torchtitan's docs/performance.md: batch, length, checkpointing and tokens a second a GPU
TORCHTITAN = {
    "Llama 3 70B": (1, 8192, True, 331),
    "Llama 2 13B": (2, 4096, False, 2162),
    "Llama 2 70B": (2, 4096, True, 353),
}
PLANS = {"Llama 3 8B": (8, 60), "Llama 3 70B": (64, 180)}  # GPUs, and the most seconds
MOST_GIB = 2


def saved(name, folder):
    transformers.LlamaConfig(**MODELS[name]).save_pretrained(folder)
    return f"hf:{folder}"


def throughput(folder):
    for name, (batch, seq, checkpointing, measured) in TORCHTITAN.items():
        step = dict(batch=batch, seq=seq, checkpointing=checkpointing, precision="bf16-mixed")
        p = patchprof.size(saved(name, folder), train=True, gpus=64, shard="fsdp", **step)
        predicted = batch * seq / p.estimated_seconds("A100")
        error = predicted / measured - 1
        print(f"{name}: {predicted:,.0f} tokens/s a GPU for {measured:,} ({error:+.1%})")
        yield abs(error) <= 0.15


def plans(folder):
    for name, (gpus, most_seconds) in PLANS.items():
        flags = f"--hardware H100 --gpus {gpus} --seq 4096 --tokens 1T".split()
        command = [sys.executable, "-m", "patchprof", "plan", saved(name, folder), *flags]
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
        seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        busy, gib = sum(after[:2]) - sum(before[:2]), after.ru_maxrss / 2**20
        print(f"{name}: {seconds:.0f} s ({busy:.0f} s of CPU), at most {gib:.2f} GiB", flush=True)
        yield seconds <= most_seconds and gib <= MOST_GIB


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        met = list((plans if sys.argv[1:] == ["plans"] else throughput)(folder))
    sys.exit(0 if all(met) else "a target was missed")
