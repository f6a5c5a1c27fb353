"""What each finding must see, and what it must leave alone."""

from dataclasses import replace

import mistakes
import pytest
import torch
from helpers import Custom
from torch import nn
from torch.nn import functional as F

import patchprof
from patchprof.advice import FROM_COUNTS

# So slow that small models keep it busy
SLOW = patchprof.Peaks(1e5, 1e5)


def codes(p, device=SLOW):
    return {one.code: one for one in p.advice(device)}


def trained(model, *inputs, **keywords):
    with patchprof.profile(model, memory=True) as p:
        model(*inputs, **keywords).sum().backward()
    return p


def layers(*names):
    return {name: nn.Linear(8, 8) for name in names}


def positions(x):
    return torch.arange(3, device=x.device)


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda x: positions(x).sum().item(), "item()"),
        (lambda x: bool(positions(x).any()), "bool()"),
        (lambda x: positions(x).tolist(), "tolist()"),
        (lambda x: positions(x).nonzero(), "nonzero()"),
        (lambda x: x[positions(x) > 0], "a mask"),
        (lambda x: torch.where(positions(x) > 0), "one argument"),
        (lambda x: x.repeat_interleave(positions(x), 0), "output_size"),
        (lambda x: x.repeat_interleave(positions(x), 0, output_size=3), None),
        (lambda x: torch.where(torch.ones(3, device="cpu") > 0), None),
        (lambda x: torch.rand([], device="cpu").item(), None),  # as LayerDrop does
        (lambda x: x[positions(x)], None),
    ],
)
def test_which_reads_stall_a_gpu(read, cause):
    model = Custom(lambda m, x: (read(x), x @ m.w)[1])
    found = codes(patchprof.size(model, inputs="3x8"))
    assert cause in found["host_sync"].text if cause else "host_sync" not in found


def test_a_loop_may_read_its_loss():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(model.parameters())  # which reads its step counts
    with patchprof.profile(model) as p:
        (loss := model(torch.ones(8)).sum()).backward()
        optimizer.step()
        loss.item()
    assert "host_sync" not in codes(p)


def test_a_plain_profile_gives_what_counts_can_show():
    options = dict(optimizer="adamw", by_hand=True, reads=torch.Tensor.item, batch=1, seq=8)
    plain, tracked = (codes(mistakes.run(memory=m, **options)) for m in (False, True))
    assert set(plain) == {"host_sync", "unfused_optimizer"} == set(tracked) & set(FROM_COUNTS)
    assert plain["unfused_optimizer"].seconds == tracked["unfused_optimizer"].seconds


def in_no_grad(layer, x):
    with torch.no_grad():
        return layer(x)


def into_a_buffer(m, x):
    m.mean.copy_(in_no_grad(m.other, x).mean(0))
    return m.main(x)


@pytest.mark.parametrize(
    ("body", "is_unused"),
    [
        (lambda m, x: (m.other(x), m.main(x))[1], True),
        (lambda m, x: (in_no_grad(m.other, x), m.main(x))[1], True),
        (lambda m, x: m.main(x) - in_no_grad(m.other, x), False),  # a teacher
        (lambda m, x: m.main(m.other(x).detach()), False),  # a frozen encoder
        (lambda m, x: m.main(x)[m.other(x).argmax(0) % 3], False),  # a router
        (lambda m, x: m.main(x) * m.other(x).sum().item(), False),
        (into_a_buffer, False),
    ],
)
def test_work_outside_autograd_may_still_reach_the_loss(body, is_unused):
    model = Custom(body, **layers("main", "other"), mean=nn.Buffer(torch.zeros(8)))
    p = trained(model, torch.ones(3, 8))
    assert [one.module for one in p.advice(SLOW) if one.code == "unused_output"] == (
        ["other"] * is_unused
    )


def test_a_forward_pass_has_no_unused_output():
    model = Custom(lambda m, x: (m.other(x), m.main(x))[1], **layers("main", "other"))
    assert patchprof.summary(model, torch.ones(3, 8), memory=True).advice(SLOW) == []


def test_a_router_or_a_pooling_softmax_is_no_attention():
    model = Custom(lambda m, x: m.gate(x).softmax(-1) @ m.main(x).mT, **layers("main", "gate"))
    p = trained(model, torch.ones(2, 64, 8))
    assert "unfused_attention" not in codes(p)


def test_torchs_attention_is_not_blamed_for_the_cpus_lack_of_a_kernel():
    model = Custom(lambda m, x: F.scaled_dot_product_attention(x @ m.w, x, x, dropout_p=0.5))
    p = trained(model, torch.ones(1, 2, 64, 8))
    assert p.at_peak.by_use["attention_scores"] > p.peak_bytes / 2
    assert "unfused_attention" not in codes(p)


def test_attention_by_einsum_in_inference_mode():
    def attend(m, x):
        return torch.einsum("bqk,bkd->bqd", torch.einsum("bqd,bkd->bqk", x, x).softmax(-1), x)

    model, x = Custom(attend), torch.ones(2, 128, 8)
    with patchprof.profile(model, memory=True) as p, torch.inference_mode():
        model(x)
    assert codes(p)["unfused_attention"].bytes == pytest.approx(2 * 4 * 2 * 128 * 128, rel=0.05)


def test_torchs_masks_mark_the_padding_and_may_come_by_position():
    model = nn.TransformerEncoderLayer(8, 2, 8)
    padding = torch.arange(10) >= torch.tensor([[10], [5], [3], [2]])
    p = trained(model, torch.ones(10, 4, 8), None, padding)
    assert "50% of the tokens are padding (20 of 40)" in codes(p)["padding"].text


def test_a_mask_over_a_cache_is_not_of_this_steps_tokens():
    class Decoder(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    mask = (torch.arange(10) > 6).repeat(4, 1)
    assert trained(Decoder(8, 8), torch.ones(4, 1, 8), attention_mask=mask).padding is None
    assert trained(Decoder(8, 8), torch.ones(4, 10, 8), attention_mask=mask).padding.padded == 28


@pytest.mark.parametrize(
    ("make", "is_advised"),
    [
        (lambda weights: torch.optim.SGD(weights, momentum=0.9), True),
        (torch.optim.Adagrad, True),
        (torch.optim.SGD, False),  # one pass already
        (torch.optim.RMSprop, False),  # torch has no fused kernel for it
        (lambda weights: torch.optim.Adam(weights, fused=True), False),
    ],
)
def test_only_an_optimizer_that_can_be_fused_is_told_to(make, is_advised):
    model = nn.Linear(64, 64)
    optimizer = make(model.parameters())
    for _ in range(2):
        with patchprof.profile(model) as p:
            model(torch.ones(64)).sum().backward()
            optimizer.step()
    assert ("unfused_optimizer" in codes(p)) == is_advised


def test_an_optimizer_inside_another_is_found():
    p = patchprof.size(nn.Linear(256, 256), inputs="1x256", train=True, precision="bf16-master")
    assert codes(p)["unfused_optimizer"].text.startswith("AdamW")


def test_a_step_that_ran_out_of_memory_is_told_to_checkpoint():
    def fail(m, x):
        m.blocks(x)
        raise torch.OutOfMemoryError("CUDA out of memory")

    blocks = (nn.Sequential(*(nn.Tanh() for _ in range(4))) for _ in range(4))
    model, x = Custom(fail, blocks=nn.Sequential(*blocks)), torch.ones(4096, requires_grad=True)
    with pytest.raises(torch.OutOfMemoryError), patchprof.profile(model, memory=True) as p:
        model(x)
    assert codes(p, "H100")["checkpointing"].module == "blocks.0"


def test_advice_needs_no_links_and_no_timeline():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    p = patchprof.size(model, inputs="1x256", train=True, gpus=2, shard="ddp")
    whole = codes(p)["unfused_optimizer"]
    bare = codes(replace(p, at_peak=None, memory_timeline=()))["unfused_optimizer"]
    assert (bare.seconds, bare.bytes) == (whole.seconds, 0) and whole.bytes > 0


def test_advice_needs_a_device_whose_speed_is_known():
    with pytest.raises(ValueError, match="device"):
        trained(nn.Linear(8, 8), torch.ones(8)).advice()


def test_a_fallback_to_torchs_math_kernel_is_named():
    model = Custom(lambda m, x: F.scaled_dot_product_attention(x @ m.w, x, x))
    found = codes(patchprof.size(model, inputs="2x64x8", train=True))
    assert "four dimensions" in found["unfused_attention"].text


def test_a_librarys_check_is_left_out_unless_it_is_dear_or_in_each_layer():
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=2)
    options = dict(sizes, vocab_size=16, num_hidden_layers=3, experts_implementation="eager")
    model = transformers.MixtralModel(transformers.MixtralConfig(**options))
    with patchprof.profile(model) as p:
        model(torch.ones(1, 4, dtype=torch.long), use_cache=False)
    assert patchprof.merge([p, p])[""].syncs_in_library
    listed = [one.module for one in p.advice(SLOW) if one.code == "host_sync"]
    assert listed == ["layers.0.mlp.experts"]
    alone = replace(p, modules=p.modules[:1])
    assert codes(alone, "H100")["host_sync"].module == ""


def test_a_users_single_read_is_listed_even_from_a_hook():
    model = nn.Sequential(nn.Linear(8, 8))
    model[0].register_forward_hook(lambda _, inputs, output: output * output.max().item())
    assert "host_sync" in codes(trained(model, torch.ones(3, 8)))


def test_no_batch_is_made_absurdly_large():
    advice = codes(trained(nn.Linear(8, 8), torch.ones(1, 8)), "H100")["launch_bound"]
    assert "batch" not in advice.text and "reduce-overhead" in advice.text


def test_a_step_that_raised_is_not_told_to_grow():
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(500, 8))
    with pytest.raises(RuntimeError), patchprof.profile(model, memory=True) as p:
        model(torch.ones(64, 512))
    assert "launch_bound" not in codes(p, "H100")
    assert "RuntimeError in module 1 at" in p.notes[0]


@pytest.mark.parametrize("is_learned", [True, False])
def test_attention_with_a_learned_bias_says_what_its_gain_needs(is_learned):
    bias = nn.Parameter(torch.zeros(64, 64), requires_grad=is_learned)
    model = Custom(lambda m, x: ((x @ m.w) @ x.mT + m.bias).softmax(-1) @ x, bias=bias)
    advice = codes(trained(model, torch.ones(4, 64, 8)))["unfused_attention"]
    assert ("learned" in advice.text) == is_learned


@pytest.mark.parametrize("need_weights", [True, False])
def test_torchs_attention_layer_is_told_its_switch(need_weights):
    def attend(m, x):
        return m.layer(x, x, x, need_weights=need_weights)[0]

    p = trained(Custom(attend, layer=nn.MultiheadAttention(8, 2)), torch.ones(64, 2, 8))
    assert any("need_weights=False" in one.text for one in p.advice(SLOW)) == need_weights


def test_padding_to_a_better_size_adds_little_work():
    model = nn.Linear(4096, 196, bias=False)
    p = patchprof.size(model, inputs="65536x4096", dtype="bfloat16")
    assert codes(p, "H100")["unaligned_product"].text.endswith("pad it to 200")


def test_a_loss_of_gathered_log_probabilities_holds_its_gradients():
    targets = torch.zeros(64, 1, dtype=torch.long)
    model = Custom(
        lambda m, x: m.head(x).log_softmax(-1).gather(1, targets), head=nn.Linear(8, 512)
    )
    p = trained(model, torch.ones(64, 8))
    assert p.at_peak.by_use["loss"] == 3 * 4 * 64 * 512  # log-probabilities, and two gradients


def test_a_run_on_the_cpu_says_that_it_cannot_follow_a_list():
    def body(m, x):
        return m.main(x) * torch.tensor(m.other(x).tolist())

    p = trained(Custom(body, **layers("main", "other")), torch.ones(3, 8))
    assert "tolist()" in codes(p)["unused_output"].text


def test_capped_scores_are_not_sent_to_a_kernel_without_a_cap():
    model = Custom(lambda m, x: ((x @ m.w) @ x.mT).tanh().softmax(-1) @ x)
    text = codes(trained(model, torch.ones(4, 64, 8)))["unfused_attention"].text
    assert "flex_attention" in text and "scaled_dot_product_attention" not in text


def test_an_unused_head_with_batch_norm_is_named_whole():
    head = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model = Custom(lambda m, x: (m.head(x), m.main(x))[1], **layers("main"), head=head)
    assert codes(trained(model, torch.ones(3, 8)))["unused_output"].module == "head"


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_each_optimizer_is_named_and_none_for_complex_weights(dtype):
    model = nn.Linear(64, 64, dtype=dtype)
    optimizers = torch.optim.Adam([model.weight]), torch.optim.SGD([model.bias])
    with patchprof.profile(model) as p:
        model(torch.ones(64, dtype=dtype)).abs().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    named = [one.text.split(" move")[0] for one in p.advice(SLOW) if "optimizer" in one.code]
    assert named == ["Adam and SGD"] * (not dtype.is_complex)


def test_a_check_that_only_the_cpu_makes_is_no_sync():
    model = Custom(lambda m, x: F.one_hot(x.argmax(-1), 8).float() @ m.w)
    assert "host_sync" not in codes(trained(model, torch.ones(3, 8)))


class Masked(nn.Linear):
    def forward(self, x, attention_mask=None, padding_mask=None):
        return super().forward(x)


REAL_TOKENS = torch.arange(8) < torch.tensor([[8], [2]])


@pytest.mark.parametrize(
    "masks, padded",
    [
        (dict(attention_mask=torch.zeros(2, 8).masked_fill(~REAL_TOKENS, -1e9)), 6),
        (dict(padding_mask=torch.zeros(2, 8).masked_fill(~REAL_TOKENS, -torch.inf)), 6),
        (dict(attention_mask=REAL_TOKENS.float()), 6),
        (dict(attention_mask=torch.arange(8) < torch.tensor([[8], [0]])), 8),
        (dict(attention_mask=torch.zeros(2, 8)), None),
        (dict(padding_mask=torch.ones(2, 8, dtype=torch.bool)), None),
        (dict(padding_mask=REAL_TOKENS), None),
    ],
)
def test_a_mask_is_never_read_backwards(masks, padded):
    p = trained(Masked(4, 4), torch.ones(2, 8, 4), **masks)
    assert (p.padding and p.padding.padded) == padded


TARGETS = torch.zeros(512, dtype=torch.int64)


@pytest.mark.parametrize(
    "loss",
    [
        lambda head, x: head(x).logsumexp(-1).sum(),
        lambda head, x: F.nll_loss(head(x).softmax(-1).log(), TARGETS),
        lambda head, x: F.binary_cross_entropy_with_logits(y := head(x), torch.zeros_like(y)),
        lambda head, x: sum(F.cross_entropy(head(part), TARGETS[:64]) for part in x.chunk(8)),
    ],
    ids=["logsumexp", "log of softmax", "binary", "chunks that are all kept"],
)
def test_each_way_to_write_a_large_loss(loss):
    model = nn.ModuleDict({"head": nn.Linear(8, 1024), "teacher": nn.Linear(8, 1024)})
    with patchprof.profile(model, memory=True) as p:
        total = loss(model["head"], x := torch.ones(512, 8))
        with torch.no_grad():
            model["teacher"](x)
        total.backward()
    assert codes(p)["large_logits"].module == "head"
    assert p.at_peak.by_use["loss"] >= 512 * 1024 * 4


def test_a_softmax_that_is_spelled_out():
    def attend(model, x):
        weights = (x @ model.w @ x.mT).exp()
        return weights / weights.sum(-1, keepdim=True) @ x

    advice = codes(trained(Custom(attend), torch.zeros(2, 256, 8)))["unfused_attention"]
    assert "call scaled_dot_product_attention" in advice.text and advice.bytes > 2 * 256**2 * 4


def test_every_odd_side_of_a_matrix_is_named():
    layer = nn.Linear(4099, 10001, dtype=torch.bfloat16, device="meta")
    text = codes(patchprof.size(layer, inputs="16384x4099"), "H100")["unaligned_product"].text
    assert "pad it to 10008" in text and "also pad 4099 to 4104" in text


def test_tf32_does_nothing_for_fused_attention():
    model = Custom(lambda m, x: F.scaled_dot_product_attention(x, x, x))
    p = patchprof.size(model, inputs="8x8x4096x64")
    assert p.macs() and "slow_precision" not in codes(p, "H100")


@pytest.mark.parametrize("place", ["attribute", "argument"])
def test_a_cache_by_hand(place):
    class Attending(nn.Module):
        def forward(self, x, kv_cache=None):
            return x @ (kv_cache[0] if kv_cache else self.k_cache)

    model, keys = Attending(), torch.ones(8, 100)
    model.k_cache = keys if place == "attribute" else None
    with patchprof.profile(model, memory=True) as p:
        model(torch.ones(8), [keys] * (place == "argument"))
    assert p.at_peak.by_use["kv_cache"] == keys.nbytes


def test_a_wrapped_out_of_memory_error_is_not_said_to_fit():
    with pytest.raises(ValueError), patchprof.profile(memory=True) as p:
        torch.ones(8, 8) @ torch.ones(8, 8)
        raise ValueError("step 5 failed") from torch.OutOfMemoryError()
    assert p.coded_notes[0].code == "out_of_memory"
    assert "not known whether all its work fits" in " ".join(p.report(device="H100").split())
