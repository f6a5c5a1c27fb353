"""A comparison's changes, with those of repeated blocks folded into one line."""

from collections.abc import Hashable, Iterable

from ..results.changes import Branch, Change, size_order
from .folding import NUMBERED, ranges


class Folding:
    """Numbered siblings fold if they changed in the same way, all the way down."""

    def __init__(self, roots: list[Branch]) -> None:
        self._labels: dict[str, str] = {}  # by a module's name, that of the line that has it
        self.roots = self._level([roots], "", "")

    def summed(self, found: Iterable[Change]) -> list[Change]:
        """Any changes of the same modules, folded as the tree is, the largest first."""
        groups: dict[str, list[Change]] = {}
        for change in found:
            groups.setdefault(self._labels.get(change.name, change.name), []).append(change)
        return sorted((_sum(label, group) for label, group in groups.items()), key=size_order)

    def _level(self, families: list[list[Branch]], parent: str, folded: str) -> list[Branch]:
        """`families` are the children of like parents, of which the first is named `parent`."""
        branches = []
        for name, places in _runs(families[0]):
            members = [family[place] for family in families for place in places]
            if name.startswith(f"{parent}."):
                name = folded + name.removeprefix(parent)
            label = name + f" x{len(members)}" * (len(members) > 1)
            self._labels |= {member.change.name: label for member in members}
            children = self._level([m.children for m in members], members[0].change.name, name)
            branches.append(Branch(_sum(label, [member.change for member in members]), children))
        return sorted(branches, key=lambda branch: size_order(branch.change))


def _runs(siblings: list[Branch]) -> list[tuple[str, list[int]]]:
    """The name of each set of like siblings, and their places."""
    alike: dict[tuple[str, Hashable], dict[int, int]] = {}
    for place, branch in enumerate(siblings):
        if match := NUMBERED.fullmatch(branch.change.name):
            alike.setdefault((match[1], _likeness(branch)), {})[place] = int(match[2])
    runs = {place: (branch.change.name, [place]) for place, branch in enumerate(siblings)}
    for (stem, _), numbers in alike.items():
        # ln_1 and ln_2 are two parts of a block, not a repetition.
        if len(numbers) > (1 if stem[-1:] in ("", ".") else 2):
            first, *others = numbers
            runs[first] = stem + ranges(sorted(numbers.values())), list(numbers)
            for place in others:
                del runs[place]
    return list(runs.values())


def _likeness(branch: Branch) -> Hashable:
    name, *figures = branch.change
    below = ((one.change.name.removeprefix(f"{name}."), _likeness(one)) for one in branch.children)
    return (*figures, *below)


def _sum(label: str, group: list[Change]) -> Change:
    _, status, old, new = group[0]
    for change in group[1:]:
        old, new = old.plus(change.old), new.plus(change.new)
    return Change(label, status, old, new)
