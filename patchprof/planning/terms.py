"""What a plan's columns mean, by their keys."""

TERMS = {
    "shard": "What is split across the data-parallel GPUs: nothing (ddp), the optimizer's state"
    " (zero1), the gradients too (zero2), or the weights too (fsdp).",
    "shard_group": "The ranks that FSDP shards over. Each group holds a whole copy.",
    "tp": "Tensor parallelism: the GPUs that split each layer's matrices.",
    "cp": "Context parallelism: the GPUs that split each sequence.",
    "pp": "Pipeline parallelism: the stages that the blocks are split into. The bubble is the time"
    " that a stage waits for the pipeline to fill and drain.",
    "virtual_stages": "The interleaved stages on each GPU. More of them shrink the bubble.",
    "ep": "Expert parallelism: the GPUs that a mixture's experts are spread over.",
    "checkpointing": "Activation checkpointing: the backward pass recomputes all of each block's"
    " activations (full) or the cheap ones (selective), instead of keeping them.",
    "chunked_loss": "A chunked loss holds an eighth of the logits at a time.",
    "batch": "The samples or requests that one replica works on at once. It is 0 if not even one"
    " fits.",
    "accumulation": "The micro-batches whose gradients are added up for one optimizer step.",
    "global_batch": "The samples in one optimizer step, on all the GPUs.",
    "weight_bytes": "The weights on one GPU.",
    "cache_bytes": "The KV cache of one sequence at its longest, on one GPU.",
    "sequences": "The requests that all the replicas run at once.",
    "peak_bytes": "The most memory that tensors take on any one GPU.",
    "first_token_seconds": "The time to prefill one prompt, with no queue.",
    "seconds": "In training, the time of one optimizer step with all its micro-batches. In serving,"
    " the time of each output token after the first.",
    "mfu": "Model FLOPs utilization: the model's matmul FLOPs a second, without recomputation, as"
    " a share of the GPUs' peak rate.",
    "price_per_million_tokens": "The GPUs' price for each million tokens of output.",
}
