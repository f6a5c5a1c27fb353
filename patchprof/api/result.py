"""The `Profile` that users hold: its measurements, and the ways to show and save them.

The reports are imported as they are used, which keeps the start of a profile quick.
"""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..hardware import devices, roofline
from ..hardware.devices import Peaks
from ..hardware.estimate import Efficiencies, Estimate, likely_time
from ..reports import formats
from ..reports.output import emit, encodable, wants_color
from ..results import released, units
from ..results.measurements import Measurements, fields_of, guess_kind, set_views, with_notes
from ..results.records import Note
from ..results.rows import Line
from ..results.totals import without_masked

if TYPE_CHECKING:
    from ..advice import Advice


class Profile(Measurements):
    """What a run cost, by module, phase and operator."""

    def __init__(
        self,
        *args: Any,
        notes: Iterable[str] | None = None,
        extras: Mapping[str, int] | None = None,
        setup: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> None:
        # The three views were once fields, which programs pass to ``dataclasses.replace``.
        if notes is not None:
            fields["coded_notes"] = released.with_codes(notes, fields.get("coded_notes", ()))
        super().__init__(*args, **fields)
        if extras is not None or setup is not None:
            views = (
                self.extras if extras is None else extras,
                self.setup if setup is None else setup,
            )
            set_views(self, *views)

    def report(
        self,
        *,
        by: str = "module",
        depth: int | None = None,
        sort: str | None = None,
        columns: Sequence[str] | None = None,
        phase: str | None = None,
        match: str | None = None,
        convention: str = "all",
        fold: bool = True,
        device: str | Peaks | None = None,
        skip_masked: bool = False,
        color: bool = False,
    ) -> str:
        """The text report. Unless `depth` or `match` is given, it fits one screen.

        Args:
            by: "module" for the tree, or any other grouping of `rows`.
            depth: show the whole tree down to this many levels.
            sort: a column to order siblings by, largest first.
            columns: which columns to show, by their keys in `rows`.
            phase: count only this phase.
            match: show only names or types that contain this text, or fit this glob.
            convention: which operators the FLOPs count: "all", "matmul", "deepspeed" or "fvcore".
            fold: show repeated blocks as one line.
            device: add roofline estimates for this device.
            skip_masked: leave out attention's masked positions, as a causal kernel does.
            color: use terminal colours.
        """
        from ..reports.selection import Selection
        from ..reports.text import render

        selection = Selection(by, depth, sort, columns, phase, match, convention, fold, device)
        return render(unmasked(self) if skip_masked else self, selection, color)

    def show(self, **options: Any) -> None:
        """Print `report`, in colour if the output is a terminal."""
        emit(self.report(**{"color": wants_color(sys.stdout), **options}) + "\n")

    def table(self, format: str = "markdown", *, skip_masked: bool = False, **options: Any) -> str:
        """Every row as "markdown", "rst", "latex" or "csv", with the options of `report`.

        With ``paper=True``, each column has one unit, which its title names, and LaTeX uses
        booktabs.
        """
        from ..reports.selection import Selection
        from ..reports.tables import render

        shown = unmasked(self) if skip_masked else self
        return render(shown, formats.table_named(format), Selection(**{"fold": False, **options}))

    def html(
        self,
        *,
        convention: str = "all",
        device: str | Peaks | None = None,
        skip_masked: bool = False,
    ) -> str:
        """One page that needs no network."""
        from ..reports.html import render

        return render(unmasked(self) if skip_masked else self, convention, device)

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write the format that the suffix names. `options` go to `report`, `table` or `html`."""
        from ..reports import trace
        from ..results.storage import encode

        format = formats.format_of(path)
        if options and not format.options:
            raise TypeError(
                f"a {format.suffix} file holds everything, and takes no {', '.join(options)}"
            )
        writers: dict[formats.Format, Callable[[], str]] = {
            formats.JSON: partial(encode, self),
            formats.TRACE: partial(trace.render, self),
            formats.HTML: partial(self.html, **options),
            formats.TEXT: lambda: self.report(**options) + "\n",
            **{one: partial(self.table, one.name, **options) for one in formats.TABLES},
        }
        formats.save(path, writers)

    def roofline(
        self, device: str | Peaks | None = None, *, phase: str | None = None
    ) -> list[Line]:
        """Estimates by module: bytes moved, FLOPs per byte, its bound and its least time."""
        self._phases(phase)
        return roofline.roofline(self, devices.peaks_for(self, device), phase)

    def mfu(
        self,
        device: str | Peaks | None = None,
        *,
        seconds: float | None = None,
        recompute: bool = False,
        skip_masked: bool = False,
    ) -> float:
        """The share of the devices' peak that the matmul FLOPs reach. With `recompute`, the HFU.

        The peak is that of the fastest precision that does a tenth or more of the MACs, summed over
        the devices that did the work.
        `seconds` is the time that the same work takes unprofiled; the default is this profile's.
        `skip_masked` leaves out attention's masked positions.
        """
        peaks = roofline.peaks_of_each_device(self, device)
        seconds = self.seconds() if seconds is None else seconds
        if seconds is None or not seconds > 0:
            raise ValueError(f"MFU needs a time above zero, not {seconds}; give seconds=...")
        work = self._work(None, None, None, skip_masked=skip_masked)
        return roofline.utilization(work, peaks, seconds, recompute)

    def estimate(self, device: str | Peaks | None = None, **efficiencies: float) -> Estimate:
        """The time that this work is likely to take on a device, with its range and its parts.

        The roofline gives the least time; this allows for real kernels and for communication.

        Args:
            device: a name such as "H100", or its `Peaks`. The default is the profile's own.
            efficiencies: values to use instead of the device's own, for any of ``matmul``,
                ``attention``, ``memory``, ``link``, ``overlap``, ``launch`` and ``hop``.
        """
        return likely_time(self, devices.peaks_for(self, device), Efficiencies.of(efficiencies))

    def estimated_seconds(self, device: str | Peaks | None = None, **efficiencies: float) -> float:
        """The seconds of `estimate`."""
        return self.estimate(device, **efficiencies).seconds

    def advice(self, device: str | Peaks | None = None) -> list["Advice"]:
        """Changes that would save time or memory on a device, the largest gain first.

        An efficient step gets none. Most kinds need `size`, or ``profile(memory=True)``.

        Args:
            device: a name such as "H100", or its `Peaks`. The default is the profile's own.
        """
        from ..advice import advise

        return advise(self, devices.peaks_for(self, device))

    def __getstate__(self) -> dict[str, Any]:
        return fields_of(self) if vars(self) else {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle has the three views in place of the typed records."""
        given = {*self.__dataclass_fields__, "notes", "extras", "setup"} & state.keys()
        if given:
            Profile.__init__(self, **{name: state[name] for name in given})
            self.kind = state.get("kind") or guess_kind(self)

    def __str__(self) -> str:
        return encodable(self.report())

    def __repr__(self) -> str:
        if not vars(self):
            return "<Profile, still running>"
        totals = map(units.count, (self.flops(), self.macs(), self.params()))
        short = ", some operators uncounted" if self.uncounted else ""
        return "<Profile: {} FLOPs, {} MACs, {} parameters{}>".format(*totals, short)

    def _repr_html_(self) -> str:
        from ..reports.html import framed

        return framed(self.html())

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and name in self.__dataclass_fields__:
            raise RuntimeError(
                "a profile is filled in when its with block ends; read it after that"
            )
        raise AttributeError(f"a Profile has no attribute {name!r}")


def to_profile(measurements: Measurements) -> Profile:
    return Profile(**fields_of(measurements))


def unmasked(profile: Profile) -> Profile:
    """The profile of kernels that skip attention's masked pairs."""
    profile.macs(skip_masked=True)  # which warns of, or refuses, masks that are not known
    rows = (row._replace(work=tuple(map(without_masked, row.work))) for row in profile.modules)
    note = "attention's masked positions are left out"
    note += ", except in the list of calls" * bool(profile.calls)
    return with_notes(replace(profile, modules=tuple(rows)), Note("masked_left_out", note))


def load(path: str | os.PathLike[str]) -> Profile:
    """Read a profile that was saved as ``.json``."""
    from ..results.storage import read

    return to_profile(read(path))


def as_profile(source: Profile | str | os.PathLike[str]) -> Profile:
    if isinstance(source, Profile):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"expected a Profile or the path of one, not a {type(source).__name__}")
    return load(source)


def merge(profiles: Iterable[Profile | str | os.PathLike[str]]) -> Profile:
    """One profile from those of several ranks. Files are read one at a time.

    Profiles of different models are refused, unless each has its rank, as pipeline stages do.
    """
    from ..results.merging import merged

    if isinstance(profiles, str | os.PathLike | Profile):
        raise TypeError("merge takes a list of profiles or paths, one for each rank")
    return to_profile(merged(map(as_profile, profiles)))
