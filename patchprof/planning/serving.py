"""A plan for serving: from a workload to the GPUs that it needs, and what its tokens cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch.nn import Module

from ..hardware import devices
from ..hardware.routes import UnknownLinksError
from ..reports import outlook
from ..reports.columns import Column
from ..results import units
from ..results.layout import EP, TP, Layout
from ..results.rows import Line
from ..results.spelling import spelled
from ..sizing.errors import ImpossibleError
from ..sizing.limits import MOST_BATCH
from . import basis, launching, remedies, result, sentences
from .cluster import Cluster
from .replica import WIDTHS, Replica, last_good
from .request import PlanOptions
from .result import MOST_ROOM, WHOLE, Card, Omissions, Plan
from .sampler import EVERY_EXPERT
from .search import WORTH_IT
from .sentences import counted, rough
from .server import Model, Server

_USUAL_WIDTH = 8  # a wider replica is tried only if none of the others fits
_MOST_LINES = 8
_NOT_OF_A_SERVER = (EVERY_EXPERT,)  # the codes of notes on the model's own code
_TOO_SLOW, _PRICE = "too slow", "price_per_million_tokens"
_CAUSES = {
    "compute_seconds": "compute and memory traffic",
    "communication_seconds": "communication",
    "stall_seconds": "other requests' prefills",
}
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
    _PRICE: Column("price/M tokens", sentences.price),
    **{key: Column(key, str) for key in ("most_batch", "best_at", *_CAUSES)},
}


class _Trial(NamedTuple):
    line: Line
    replica: Replica
    gpus: int | None  # those that there are, which are paid for even if some are idle

    @property
    def serves(self) -> bool:
        return self.line["fits"] and self.line["remark"] != _TOO_SLOW

    @property
    def rank(self) -> tuple[float, ...]:
        """What serves comes first, by its cost. Then comes what is nearest to serving."""
        line = self.line
        if self.serves:
            hourly = (self.gpus or line["gpus"]) * (self.replica.cluster.price or 1)
            return 0, hourly / line["tokens_per_second"], line["seconds"]
        fullness = line["peak_bytes"] / self.replica.cluster.memory
        return (1, line["seconds"]) if line["fits"] else (2, fullness)

    def outdoes(self, other: "_Trial") -> bool:
        """By enough to be worth one more setting."""
        (group, cost, *_), (its_group, its_cost, *_) = self.rank, other.rank
        return (group, WORTH_IT * cost) < (its_group, its_cost)

    @property
    def causes(self) -> dict[str, float]:
        return {words: self.line.get(key, 0.0) for key, words in _CAUSES.items()}

    @property
    def uses(self) -> dict[str, float]:
        line = self.line
        weights, cache = line["weight_bytes"], max(line["batch"], 1) * line["cache_bytes"]
        rest = line["peak_bytes"] - weights - cache
        return {"weights": weights, "KV cache": cache, "activations": rest}

    def __str__(self) -> str:
        line = self.line
        replicas = counted(line["gpus"] // line[TP], "replica")
        return sentences.listed(
            [
                f"{replicas} of {line[TP]} x {line['hardware']}",
                self.gpus and self.gpus > line["gpus"] and f"{self.gpus - line['gpus']} left idle",
                line[EP] > 1 and f"expert parallel over {line[EP]}",
                line["batch"] and f"{counted(line['batch'], 'request')} at once in each",
            ]
        )


@dataclass
class Serving:
    spec: str | Module
    options: PlanOptions
    clusters: list[Cluster]

    def __post_init__(self) -> None:
        least = basis.gpus_of(self.options)
        self.gpus = None if self.options.rate else least
        half = "fp16" if any(cluster.half == "fp16" for cluster in self.clusters) else "bf16"
        self.model, self.omissions = Model.of(self.spec, self.options, half), Omissions()

    def plan(self) -> Plan:
        trials = self._shortlist()
        best, lines = trials[0], [one.line for one in trials]
        if not best.serves and (no_links := self.omissions.causes.get(UnknownLinksError.__name__)):
            raise no_links  # which may be all that stands in the way
        usual = {"hardware": best.line["hardware"], "gpus": self.gpus, EP: 1, "fits": True}
        unshown = ["room_bytes", "most_batch", "best_at", *_CAUSES, *result.constant(lines, usual)]
        unshown += ["sequences", "requests_per_second", "tokens_per_second"] * (not self.gpus)
        answers = self._reasons(best) if best.serves else [self._remedies(best)]
        old_gpus = [
            f"On the {cluster.name}: {warning}"
            for cluster in self.clusters
            for warning in outlook.unfused_attention(self.model.decode.profile, cluster.peaks)
        ]
        return Plan(
            self._heading(),
            _COLUMNS,
            lines,
            [*answers, *filter(None, self._notes(best))],
            [*self.model.sampler.warnings, *old_gpus],
            paper=False,
            data_only=unshown,
            verbatim=self._launch(best) if best.serves else "",
            cards=[_card(one, one is best and best.serves) for one in trials],
            timed="each token after the first",
            answers=len(answers),
        )

    def _shortlist(self) -> list[_Trial]:
        """A kind of GPU on which nothing serves shows what comes nearest."""
        found, each = [], max(_MOST_LINES // len(self.clusters), 1)
        for cluster in self.clusters:
            own = sorted(self._trials(cluster), key=lambda one: one.rank)
            found += [one for one in own if one.serves][:each] or own[:1]
        if not found:
            raise next(iter(self.omissions.causes.values()))
        if serving := [one.line for one in found if one.serves]:
            max(serving, key=lambda line: line["room_bytes"])["best_at"] = MOST_ROOM
        return sorted(found, key=lambda one: one.rank)

    def _trials(self, cluster: Cluster) -> Iterator[_Trial]:
        """One for each width of a replica. GPUs that make no whole replica are left idle."""
        options, any_fits = self.options, False
        gpus = self.gpus or WIDTHS[-1]
        widths = (
            n for n in range(1, WIDTHS[-1] + 1) if (n in WIDTHS and n <= gpus) or not gpus % n
        )
        for tp in [options.tp] if options.tp else widths:
            if tp > _USUAL_WIDTH and any_fits:
                break
            usual = (1, tp) if self.model.structure.experts else (1,)
            sizes = (
                ep for ep in dict.fromkeys([options.ep] if options.ep else usual) if not tp % ep
            )
            if found := [
                one for ep in sizes if (one := self._trial(cluster, Layout(tp=tp, ep=ep)))
            ]:
                any_fits |= found[0].line["fits"]
                yield found[-1] if found[-1].outdoes(found[0]) else found[0]

    def _trial(self, cluster: Cluster, layout: Layout) -> _Trial | None:
        try:
            replica = Replica(Server(self.model, layout), cluster, self.options.output)
            return _Trial(self._line(replica), replica, self.gpus)
        except (ImpossibleError, UnknownLinksError) as error:
            self.omissions.add(type(error).__name__, error)
            return None

    def _most_requests(self, replica: Replica) -> int:
        """That a replica can run at once. If even one is too slow, the line shows by how much."""
        if self.options.concurrency:
            return self.options.concurrency
        most, limit = last_good(MOST_BATCH, replica.holds), self.options.latency
        if most and limit:
            return max(last_good(most, lambda n: replica.token_seconds(n) <= limit), 1)
        return most

    def _load(self, replica: Replica, most: int) -> tuple[int, int]:
        """The requests that a replica does run at once, and the replicas."""
        options, count = self.options, max((self.gpus or 0) // replica.server.layout.tp, 1)
        if not (options.output and most):
            return most, count
        if options.rate:
            count = math.ceil(options.rate * options.output / replica.tokens_per_second(most))
        if options.concurrency:
            return most, count
        # More requests than it takes to reach this rate would only make each token slower.
        enough = replica.tokens_per_second(most) / WORTH_IT
        enough = options.rate * options.output / count if options.rate else enough
        return min(
            most, 1 + last_good(most, lambda n: replica.tokens_per_second(n) < enough)
        ), count

    def _line(self, replica: Replica) -> Line:
        most, server = self._most_requests(replica), replica.server
        batch, replicas = self._load(replica, most)
        line = {
            "hardware": replica.cluster.name,
            "gpus": replicas * server.layout.tp,
            TP: server.layout.tp,
            EP: server.layout.ep,
            "weight_bytes": server.weight_bytes,
            "cache_bytes": server.cache_bytes,
            "batch": batch,
            "sequences": batch * replicas,
            "most_batch": most,
            "best_at": None,
            **replica.cluster.fit(server.peak_bytes(max(batch, 1))),
        }
        return line | self._speeds(replica, batch, replicas) if batch else line

    def _speeds(self, replica: Replica, batch: int, replicas: int) -> Line:
        options, seconds = self.options, replica.token_seconds(batch)
        tokens = replicas * replica.tokens_per_second(batch)
        if options.rate and options.output:
            tokens = options.rate * options.output
        hourly = (replica.cluster.price or 0) * (self.gpus or replicas * replica.server.layout.tp)
        line = {
            "first_token_seconds": replica.first_token,
            "seconds": seconds,
            **dict(zip(_CAUSES, replica.causes(batch), strict=True)),
            "tokens_per_second": tokens,
            "requests_per_second": options.output and tokens / options.output,
            _PRICE: hourly / 3600 / tokens * 1e6 or None,
        }
        return line | ({"remark": _TOO_SLOW} if seconds > (options.latency or math.inf) else {})

    def _reasons(self, best: _Trial) -> list[str]:
        merit = "has the most tokens a second" if self.gpus else "needs the fewest GPUs"
        merit = "is cheapest" if best.line[_PRICE] else merit
        return [
            f"Choose the first line, which {merit}: {best}.",
            sentences.time("A token", best.causes, best.replica.step(best.line["batch"])),
            sentences.memory(best.uses, best.line["room_bytes"]),
        ]

    def _remedies(self, nearest: _Trial) -> str:
        if nearest.line["fits"]:
            quickest = units.rough_duration(nearest.line["seconds"])
            return (
                f"No set-up is quick enough: the quickest token takes {quickest}. A wider tp,"
                " smaller weights or a faster GPU would shorten it."
            )
        found = remedies.for_serving(self.spec, self.options, nearest.replica)
        return f"Nothing fits. {remedies.sentence(found, 'a wider tp or quantised weights')}"

    def _notes(self, best: _Trial) -> Iterator[str]:
        prefills = (
            "Tokens/s count the output, and allow for the prefills."
            if self.options.output
            else f"Tokens/s count decoding alone; {spelled('output')} adds the prefills."
        )
        times = "The first token is a lone prompt's, with no queue, and the next is at that batch. "
        batch, work = best.line["batch"], self.model.decode.profile
        speeds = times + prefills * bool(self.gpus) if batch else ""
        whose = "Weights, cache and peak are one GPU's, and the batch is one replica's."
        yield f"{whose} {speeds}".strip()
        if (needed := self._in_flight(best.line)) < batch / 2:
            yield (
                f"At this rate only about {math.ceil(needed):,} of those requests are in flight."
                f" Without {spelled('concurrency')}, the plan may find fewer GPUs."
            )
        yield best.replica.cluster.legend(best.replica.step(batch) if batch else None)
        others = {cluster.memory for cluster in self.clusters} - {best.replica.cluster.memory}
        yield from map(outlook.room, sorted(others))
        peaks = (devices.peaks_for(work, cluster.device) for cluster in self.clusters)
        yield from dict.fromkeys(outlook.widening(work, one) for one in peaks)
        if self.model.holds_scores:
            yield (
                "This code holds all of attention's scores at once. A server would not, so it would"
                " prefill faster and in less memory."
            )
        yield from self.omissions.notes() if not best.serves or best.line[TP] == 1 else ()
        notes = self.model.sampler.notes.items()
        yield from (text for code, text in notes if code not in _NOT_OF_A_SERVER)

    def _in_flight(self, line: Line) -> float:
        """In each replica, by Little's law. Only a rate can make it fewer than the batch."""
        rate, output = self.options.rate, self.options.output
        if not (rate and output and self.options.concurrency):
            return math.inf
        return rate * output * line["seconds"] * line[TP] / line["gpus"]

    def _precision(self, clusters: list[Cluster]) -> str | None:
        """If one GPU lacks bfloat16, the model is sized in float16, which costs the same."""
        if self.options.precision or self.options.dtype:
            return self.model.asked.precision
        return " or ".join(dict.fromkeys(cluster.half for cluster in clusters))

    def _launch(self, best: _Trial) -> str:
        precision = self._precision([best.replica.cluster])
        return launching.for_serving(self.spec, self.model, best.line, precision)

    def _heading(self) -> str:
        options, model, given = self.options, self.model, self.model.prefill.input
        prompt = f"{given.seq:,} tokens a sequence" if given.seq else f"the input is {given}"
        parts = [
            f"{given.seq:,} tokens in and {options.output:,} out" if options.output else prompt,
            options.rate and f"{options.rate:,g} requests a second",
            options.latency and f"at most {units.duration(options.latency)} a token",
            self._precision(self.clusters),
            model.asked.quantize and f"weights in {model.asked.quantize}",
            model.cache_share < 1 and "cache in fp8",
        ]
        kinds = " or ".join(cluster.name for cluster in self.clusters)
        gpus = f"{self.gpus:,} x {kinds}" if self.gpus else kinds
        return sentences.heading("Serving", model.prefill, model.sampler.params, gpus, parts)


def _card(trial: _Trial, is_choice: bool) -> Card:
    line, cluster = trial.line, trial.replica.cluster
    figures = [
        counted(line["gpus"], "GPU"),
        line["batch"] and f"{rough(line['tokens_per_second'])} tokens/s",
        line.get(_PRICE) and f"a million tokens cost {sentences.price(line[_PRICE])}",
    ]
    tags, figure = result.tags_of(line, is_choice), sentences.listed(figures)
    return Card(str(trial), tags, figure, trial.causes, trial.uses, cluster.memory, cluster.usable)
