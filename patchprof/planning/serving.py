"""A plan for serving: from a workload to the GPUs that it needs, and what its tokens cost."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from torch.nn import Module

from ..api.result import Profile
from ..hardware import devices
from ..hardware.estimate import Estimate, likely_time
from ..hardware.routes import UnknownLinksError
from ..reports import header, outlook
from ..reports.columns import Column
from ..results import names, units
from ..results.layout import EP, TP, Layout
from ..results.rows import Line
from ..results.setup import Setup
from ..results.spelling import spelled, spelled_together
from ..sizing.errors import ImpossibleError
from ..sizing.limits import MOST_BATCH
from ..sizing.options import ModelOptions, values_of
from ..sizing.request import Request, check_count
from . import launching, result
from .cluster import Cluster
from .request import PlanOptions
from .result import WHOLE, Omissions, Plan, rough
from .sampler import Sampler
from .search import divisors_of
from .server import PREFILL_CHUNK, Model, Server

_WIDTHS = (1, 2, 4, 8, 16, 32)  # of a replica, where the GPUs are not given
_USUAL_WIDTH = 8  # a wider one is tried only if none of the others fits
_MOST_LINES = 8
_NOT_OF_A_SERVER = ("every_expert",)  # the codes of notes on the model's own code
_COLUMNS = {
    "hardware": Column("GPU", str, is_text=True),
    "gpus": Column("GPUs", WHOLE),
    TP: Column(TP, str),
    EP: Column(EP, str),
    "weight_bytes": Column("weights", units.size),
    "cache_bytes": Column("cache/seq", units.size),
    "batch": Column("batch", WHOLE),
    "sequences": Column("sequences", WHOLE),
    **result.FIT_COLUMNS,
    "first_token_seconds": Column("first token", units.rough_duration),
    "seconds": Column("next token", units.rough_duration),
    "tokens_per_second": Column("tokens/s", rough),
    "requests_per_second": Column("requests/s", rough),
    "price_per_million_tokens": Column("per M tokens", rough),
    "stall_seconds": Column("stall_seconds", str),
}
_TOO_SLOW = "too slow"


class _Trial(NamedTuple):
    line: Line
    replica: "_Replica"


def plan(model: str | Module, options: PlanOptions, clusters: list[Cluster]) -> Plan:
    for name in ("output", "concurrency"):
        check_count(name, getattr(options, name))
    for is_wrong, problem in (
        (
            options.rate and not options.output,
            f"say how many tokens a request generates, with {spelled('output')}",
        ),
        (
            options.rate and options.gpus,
            f"{spelled('rate')} decides the number of GPUs; drop it or {spelled('gpus')}",
        ),
        (
            options.ep and options.tp and options.tp % options.ep,
            f"a server deals the experts out to a replica's GPUs, so {spelled('ep')} must divide {spelled('tp')}",
        ),
    ):
        if is_wrong:
            raise ValueError(problem)
    return _Serving(model, options, clusters).plan()


def _model(model: str | Module, options: PlanOptions, half: str) -> Model:
    given = values_of(options, ModelOptions)
    Request(**{key: given[key] for key in ("gpus", TP, EP)})  # which checks those
    given = {
        k: v
        for k, v in given.items()
        if k not in ("gpus", TP, EP, "sequence_parallel", "decode", "progress")
    }
    given["precision"] = options.precision or (None if options.dtype else half)
    if options.image is None and options.inputs is None and options.seq:
        given["image"] = "none"
    sampler = Sampler(model, Request(**given | {"compile": True}, prefill=True), options.progress)
    if options.inputs is not None and options.output:
        raise ValueError(f"a prompt that grows is given by its length; use {spelled('seq')}")
    seq = options.seq or (options.output and sampler.start(batch=1).input.seq)
    context, longest = (seq and seq + (options.output or 0) // part for part in (2, 1))
    is_narrow = (
        options.cache_dtype
        and names.check("cache type", str(options.cache_dtype).lower(), ("auto", "fp8")) == "fp8"
    )
    width = (
        sampler.request.given_dtype or next(sampler.structure.model.parameters()).dtype
    ).itemsize
    return Model(sampler, context, longest, 1 / width if is_narrow else 1)


@dataclass
class _Replica:
    """A server on some GPUs, under a workload."""

    server: Server
    cluster: Cluster
    output: int | None

    def __post_init__(self) -> None:
        self.step = cache(lambda batch: self._estimate(self.server.decode(batch)))
        self.first_token = self._estimate(self.server.prefill()).seconds

    def _estimate(self, work: Profile) -> Estimate:
        peaks = devices.peaks_for(work, self.cluster.device)
        return likely_time(work, peaks, self.cluster.efficiencies, is_server=True)

    def stall(self, batch: int) -> float:
        """While a request generates its tokens, each of the others is replaced by a new one."""
        return (batch - 1) * self.first_token / self.output if self.output else 0.0

    def token_seconds(self, batch: int) -> float:
        return self.step(batch).seconds + self.stall(batch)

    def tokens_per_second(self, batch: int) -> float:
        waiting = self.first_token / self.output if self.output else 0.0
        return batch / (self.token_seconds(batch) + waiting)

    def holds(self, batch: int) -> bool:
        return self.cluster.holds(self.server.peak_bytes(batch))


def _last(most: int, is_good: Callable[[int], bool]) -> int:
    """The largest batch up to `most` that is good, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda batch: not is_good(batch))


@dataclass
class _Serving:
    spec: str | Module
    options: PlanOptions
    clusters: list[Cluster]

    def __post_init__(self) -> None:
        halves = {cluster.half for cluster in self.clusters}
        self.model = _model(self.spec, self.options, "fp16" if "fp16" in halves else "bf16")
        self.omissions = Omissions({})

    def plan(self) -> Plan:
        by_cluster = [sorted(self._trials(cluster), key=_rank) for cluster in self.clusters]
        each = max(_MOST_LINES // len(by_cluster), 1)
        # A kind of GPU on which nothing serves shows what comes nearest.
        shown = ([one for one in own if _is_good(one.line)][:each] or own[:1] for own in by_cluster)
        trials = sorted((one for own in shown for one in own), key=_rank)
        if not trials:
            raise next(iter(self.omissions.causes.values()))
        lines, (best, replica) = [one.line for one in trials], trials[0]
        time = replica.step(best["batch"]) if best["batch"] else None
        sampler, work = self.model.sampler, self.model.decode.profile
        notes = [
            *(
                self._reasons(best, time)
                if time and _is_good(best)
                else [self._remedies(best, replica)]
            ),
            self._legend(),
            replica.cluster.legend(time),
            *dict.fromkeys(
                outlook.widening(work, devices.peaks_for(work, c.device)) for c in self.clusters
            ),
            _unfused_attention(self.model),
            *self.omissions.notes(),
            *(text for code, text in sampler.notes.items() if code not in _NOT_OF_A_SERVER),
        ]
        usual = {
            "hardware": best["hardware"],
            "gpus": self.options.gpus or best[TP],
            EP: 1,
            "fits": True,
        }
        unshown = ["room_bytes", "stall_seconds", *result.constant(lines, usual)]
        unshown += ["sequences", "requests_per_second"] * bool(self.options.rate)
        return Plan(
            self._heading(),
            _COLUMNS,
            lines,
            list(filter(None, notes)),
            [*sampler.warnings, *outlook.unfused_attention(work, replica.cluster.peaks)],
            paper=False,
            data_only=unshown,
            verbatim=launching.for_serving(self.spec, self._flags(best)) if _is_good(best) else "",
        )

    def _trials(self, cluster: Cluster) -> Iterator[_Trial]:
        options, any_fits = self.options, False
        gpus = options.gpus or (None if options.rate else options.tp or options.ep or 1)
        for tp in [options.tp] if options.tp else divisors_of(gpus) if gpus else _WIDTHS:
            if tp > _WIDTHS[-1] and not options.tp or (tp > _USUAL_WIDTH and any_fits):
                break
            deals = [options.ep] if options.ep else {1, tp} if self.model.structure.experts else [1]
            for ep in (one for one in deals if not tp % one):
                try:
                    replica = _Replica(
                        Server(self.model, Layout(tp=tp, ep=ep)), cluster, options.output
                    )
                    line = self._line(replica, gpus)
                except (ImpossibleError, UnknownLinksError) as error:
                    self.omissions.add(type(error).__name__, error)
                else:
                    any_fits |= line["fits"]
                    yield _Trial(line, replica)

    def _line(self, replica: _Replica, gpus: int | None) -> Line:
        options, server, tp = self.options, replica.server, replica.server.layout.tp
        batch = options.concurrency or _last(MOST_BATCH, replica.holds)
        if options.latency and batch and not options.concurrency:
            batch = max(_last(batch, lambda n: replica.token_seconds(n) <= options.latency), 1)  # type: ignore[operator]
        replicas = (gpus or tp) // tp
        if options.rate and options.output and batch:
            wanted = options.rate * options.output
            replicas = math.ceil(wanted / replica.tokens_per_second(batch))
            if not options.concurrency:  # the last replica leaves each a little less to do
                batch = min(
                    batch,
                    1 + _last(batch, lambda n: replicas * replica.tokens_per_second(n) < wanted),
                )
        line = {
            "hardware": replica.cluster.name,
            "gpus": replicas * tp,
            TP: tp,
            EP: server.layout.ep,
            "weight_bytes": server.weight_bytes,
            "cache_bytes": server.cache_bytes,
            "batch": batch,
            "sequences": batch * replicas,
            **replica.cluster.fit(server.peak_bytes(max(batch, 1))),
        }
        return line | self._speeds(replica, batch, replicas) if batch else line

    def _speeds(self, replica: _Replica, batch: int, replicas: int) -> Line:
        options, price = self.options, replica.cluster.price
        tokens = replicas * replica.tokens_per_second(batch)
        tokens = (
            min(tokens, options.rate * options.output)
            if options.rate and options.output
            else tokens
        )
        hourly = price and price * replicas * replica.server.layout.tp
        line = {
            "first_token_seconds": replica.first_token,
            "seconds": (seconds := replica.token_seconds(batch)),
            "stall_seconds": replica.stall(batch) if options.output else None,
            "tokens_per_second": tokens,
            "requests_per_second": options.output and tokens / options.output,
            "price_per_million_tokens": hourly and hourly / 3600 / tokens * 1e6,
        }
        return line | ({"remark": _TOO_SLOW} if seconds > (options.latency or math.inf) else {})

    def _reasons(self, best: Line, time: Estimate) -> list[str]:
        tp, seconds, batch = best[TP], best["seconds"], best["batch"]
        replicas = best["gpus"] // tp
        merit = (
            "cheapest"
            if best.get("price_per_million_tokens")
            else "one with the fewest GPUs"
            if self.options.rate
            else "fastest"
        )
        parts = time.parts | {"others' prefills": best["stall_seconds"] or 0.0}
        times = {
            f"in {name}": part / seconds
            for name, part in sorted(parts.items(), key=lambda p: -p[1])
        }
        low, high = (
            units.rough_duration(end * seconds / time.seconds) for end in (time.low, time.high)
        )
        caches = batch * best["cache_bytes"]
        uses = {
            "of weights": best["weight_bytes"],
            "of KV cache": caches,
            "of activations": best["peak_bytes"] - best["weight_bytes"] - caches,
        }
        return [
            f"Choose the first line, the {merit}: {replicas:,} replica{'s' * (replicas > 1)} of {tp} x"
            f" {best['hardware']}{', with the experts dealt out' * (best[EP] > 1)}, running {batch:,} at once.",
            f"A token likely takes {units.rough_duration(seconds)} ({low} to {high}): {result.shares(times, '{:.0%}'.format)}.",
            f"Its peak of {units.size(best['peak_bytes'])} has {result.shares(uses, units.size)}. That"
            f" leaves {units.size(best['room_bytes'])} of room.",
        ]

    def _legend(self) -> str:
        counted = (
            "Tokens/s count the output, and allow for the prefills."
            if self.options.output
            else f"Tokens/s count decoding alone; {spelled('output')} adds the prefills."
        )
        return (
            "Weights, cache and peak are one GPU's, and the batch is one replica's. The first token"
            f" is a lone prompt's, with no queue, and the next is at that batch. {counted}"
        )

    def _heading(self) -> str:
        options, prefill = self.options, self.model.prefill
        asked, seq = prefill.asked or Setup(), prefill.input.seq
        parts = [
            f"{seq:,} tokens in and {options.output:,} out"
            if options.output
            else f"{seq:,} tokens a sequence"
            if seq
            else f"the input is {prefill.input}",
            options.rate and f"{options.rate:,g} requests a second",
            options.latency and f"at most {units.duration(options.latency)} a token",
            asked.precision,
            asked.quantize and f"weights in {asked.quantize}",
            self.model.cache_share < 1 and "cache in fp8",
        ]
        count = "" if options.rate else f"{options.gpus or options.tp or options.ep or 1:,} x "
        return (
            f"Serving {header.title(prefill)} ({units.count(self.model.sampler.params)} parameters) on"
            f" {count}{' or '.join(one.name for one in self.clusters)}: {', '.join(part for part in parts if part)}."
        )

    def _flags(self, best: Line) -> launching.Flags:
        chosen, precision = (
            self.model.sampler.request.quantize,
            (self.model.prefill.asked or Setup()).precision,
        )
        return {
            "tensor-parallel-size": best[TP],
            "enable-expert-parallel": best[EP] > 1,
            "max-num-seqs": best["batch"],
            "max-model-len": self.model.longest or self.model.prefill.input.seq,
            "max-num-batched-tokens": max(PREFILL_CHUNK, best["batch"]),
            "dtype": {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(
                precision or ""
            ),
            "quantization": {"fp8": "fp8", "mxfp4": "mxfp4", "nf4": "bitsandbytes"}.get(
                chosen or ""
            ),
            "kv-cache-dtype": self.model.cache_share < 1 and "fp8",
        }

    def _remedies(self, best: Line, replica: _Replica) -> str:
        if best["fits"]:
            return (
                f"No set-up is quick enough: the quickest token takes {units.rough_duration(best['seconds'])}."
                " A wider tp, smaller weights or a faster GPU would shorten it."
            )
        found = "; or ".join(self._what_would_fit(replica))
        otherwise = f"Nor would a wider tp or quantised weights. A shorter {spelled('seq')} might."
        return f"Nothing fits. {f'What would fit: {found}.' if found else otherwise}"

    def _what_would_fit(self, nearest: _Replica) -> Iterator[str]:
        """Replicas add no room, so only a wider one, smaller weights or fewer requests can."""
        batch, layout = self.options.concurrency or 1, nearest.server.layout

        def fits(model: Model, tp: int) -> bool:
            with suppress(ImpossibleError):
                return nearest.cluster.holds(Server(model, Layout(tp=tp)).peak_bytes(batch))
            return False

        if most := _last(batch, nearest.holds):
            yield f"fewer requests at once ({spelled('concurrency', most)})"
        if tp := next((n for n in _WIDTHS if n > layout.tp and fits(self.model, n)), None):
            yield f"{result.gpus(tp)} a replica ({spelled_together(**{} if self.options.rate else {'gpus': tp}, tp=tp)})"
        for name in ("fp8", "nf4")[(self.model.prefill.asked or Setup()).quantize is not None :]:
            with suppress(ImpossibleError):
                if fits(
                    _model(self.spec, replace(self.options, quantize=name), nearest.cluster.half),
                    layout.tp,
                ):
                    yield f"quantised weights ({spelled('quantize', name)})"
                    return


def _is_good(line: Line) -> bool:
    return line["fits"] and line["remark"] != _TOO_SLOW


def _rank(trial: _Trial) -> tuple[float, ...]:
    """What serves comes first, the cheapest before the rest. Then comes what is nearest to it."""
    line = trial.line
    if not _is_good(line):
        return (
            (1, line["seconds"])
            if line["fits"]
            else (2, line["peak_bytes"] / trial.replica.cluster.memory)
        )
    cost = line.get("price_per_million_tokens") or line["gpus"] / line["tokens_per_second"]
    return 0, cost, line["seconds"]


def _unfused_attention(model: Model) -> str:
    operators = model.prefill.operators
    is_fused = any(operator.kind == "attention" for operator in operators.values())
    if is_fused or not any("softmax" in name for name in operators):
        return ""
    return (
        "This code holds all of attention's scores at once. A server would not, so it would prefill"
        " faster and in less memory."
    )
