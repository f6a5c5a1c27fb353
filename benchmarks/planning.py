"""What plans cost, beside the imports that they cannot avoid: python benchmarks/planning.py

Each command runs in a new process, as a user's does. Nothing else should run meanwhile.
"""

import os
import subprocess
import sys
import tempfile
import time

import transformers

IMPORTS = "import torch; from transformers import LlamaForCausalLM"
LLAMA_3 = dict(vocab_size=128256, num_key_value_heads=8, max_position_embeddings=131072)
MODELS = {
    "Llama 3 8B": transformers.LlamaConfig(intermediate_size=14336, **LLAMA_3),
    "Llama 3 70B": transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        **LLAMA_3,
    ),
    "DeepSeek-V3": transformers.DeepseekV3Config(),
}
WORKLOAD = "--decode --quantize fp8 --seq 2000 --output-tokens 300 --rate 100 --latency 50ms"
PLANS = [
    ("Llama 3 8B", "--gpus 8 --seq 4096"),
    ("Llama 3 8B", "--gpus 8 --seq 131072"),
    ("Llama 3 70B", "--gpus 16384 --seq 8192 --global-batch 2048"),
    ("DeepSeek-V3", "--gpus 1024 --seq 4096 --global-batch 8192"),
    ("Llama 3 70B", WORKLOAD),
    ("DeepSeek-V3", WORKLOAD),
]
MOST_TRAINING, MOST_SERVING = 2.5, 2  # times the imports
MOST_GIB = 1.5
ROUNDS = 2


def cost(*arguments):
    """The least seconds of a few runs, and the GiB of the last."""
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        process = subprocess.Popen([sys.executable, *arguments], **quiet)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, arguments
        times.append(time.perf_counter() - started)
    return min(times), usage.ru_maxrss / 2**20


def plans(folder):
    imports, _ = cost("-c", IMPORTS)
    print(f"The imports: {imports:.1f} s")
    for name, flags in PLANS:
        MODELS[name].save_pretrained(folder)
        command = "-m", "patchprof", "plan", f"hf:{folder}", "--hardware", "H100", *flags.split()
        seconds, gib = cost(*command)
        print(f"{name} {flags}: {seconds / imports:.1f} times that, {gib:.2f} GiB", flush=True)
        most = MOST_SERVING if "--decode" in flags else MOST_TRAINING
        yield seconds <= most * imports and gib <= MOST_GIB


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        met = list(plans(folder))
    sys.exit(0 if all(met) else "a target was missed")
