"""The totals of a run: the counted steps' own, and those inferred for the rest."""

import math
from collections import defaultdict

from .costs import Cost, Evidence, Totals
from .groups import Group, usual_spread
from .prediction import Predictor

_NOTICEABLE = 0.001  # a share by which counts must differ to be worth more counts
_MUCH = 0.25
_MOST_COUNTS = 128  # between two settlements
_MOST_GROUPS = 4096


class Ledger:
    """Uncounted steps are costed when the totals are read, so a count corrects earlier ones too.

    Now and then those costs are settled for good, which keeps memory bounded.
    """

    def __init__(self) -> None:
        self._resumed = self._counted = self._settled = Totals()
        self.predictor = Predictor()
        self.is_exact = True  # whether steps with the same evidence are held to cost the same
        self.varies = False  # whether they may differ by enough to be sampled
        self._groups: dict[Evidence, Group] = {}
        self._unsettled_counts = 0

    def add_uncounted(self, evidence: Evidence) -> Group:
        group = self._groups.get(evidence) or self._new_group(evidence)
        group.latest_gap += 1
        return group

    def add_counted(self, cost: Cost, evidence: Evidence | None) -> None:
        """With no evidence, the count stands for no other step."""
        self._counted = Totals.sum([self._counted, Totals(cost.flops, cost.macs)])
        if evidence is None:
            return
        group = self._groups.get(evidence) or self._new_group(evidence)
        for earlier in group.counts[-1:]:
            for old, new in (earlier.flops, cost.flops), (earlier.macs, cost.macs):
                self.is_exact &= old == new
                self.varies |= not math.isclose(old, new, rel_tol=_NOTICEABLE)
        group.add_count(cost)
        self.predictor.learn(evidence, cost)
        self._unsettled_counts += 1
        if self._unsettled_counts >= _MOST_COUNTS:
            self._settle([group for group in self._groups.values() if group.counts])

    def restart_from(self, totals: Totals) -> None:
        """What is known of costs stays."""
        self._resumed, self._counted, self._settled = totals, Totals(), Totals()
        for group in self._groups.values():
            group.forget_steps()

    def distrust_evidence(self) -> None:
        self.is_exact, self.varies = False, True

    def dwarfs_counts(self, evidence: Evidence) -> bool:
        """Whether one such step may be off by much, beside all that has been counted."""
        error = self.predictor.predict(evidence).error if self.predictor else 0
        return error > _MUCH * self._counted.flops > 0

    def cost_of(self, group: Group) -> Cost:
        return group.recent_cost() if group.counts else self.predictor.predict(group.evidence).cost

    def totals(self) -> Totals:
        inferred = Totals.sum([self._settled, self._inferred(list(self._groups.values()))])
        if not self.is_exact:
            inferred = inferred._replace(predicted_flops=inferred.flops)
        return Totals.sum([self._resumed, self._counted, inferred])

    def _inferred(self, groups: list[Group]) -> Totals:
        counted = [group for group in groups if group.counts]
        if self.is_exact:
            parts = [group.exact_totals() for group in counted]
        else:
            spread = usual_spread(counted, self.varies)
            parts = [group.estimated_totals(spread) for group in counted if group.uncounted]
        by_fit: defaultdict[object, list[Totals]] = defaultdict(list)
        for group in groups:
            if not group.counts and self.predictor:
                cost, error = self.predictor.predict(group.evidence)
                flops, macs = group.latest_gap * cost.flops, group.latest_gap * cost.macs
                by_fit[self.predictor.kind_of(group.evidence)].append(
                    Totals(flops, macs, flops, error * group.latest_gap)
                )
        # One fit's errors may all lean the same way, so they add up in full.
        parts += [Totals(*map(sum, zip(*each, strict=True))) for each in by_fit.values()]
        return Totals.sum(parts)

    def _new_group(self, evidence: Evidence) -> Group:
        if len(self._groups) >= _MOST_GROUPS and self.predictor:
            self._settle(list(self._groups.values()))
            kept = [group for group in self._groups.values() if group.counts][-_MOST_GROUPS // 2 :]
            self._groups = {group.evidence: group for group in kept}
        group = self._groups[evidence] = Group(evidence)
        return group

    def _settle(self, groups: list[Group]) -> None:
        self._settled = Totals.sum([self._settled, self._inferred(groups)])
        self._unsettled_counts = 0
        for group in groups:
            group.forget_steps()
