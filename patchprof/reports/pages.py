"""Pages: each is one file, with its data, styles and script inside it."""

import html
import re
from functools import cache
from pathlib import Path

import jinja2

from ..results import units
from .escaping import printable

_MARGINS, _LINE = 150, 30  # pixels
_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=([KMGTP]iB|[num]?s)\b)")
_FIT_FRAME = (
    "window.addEventListener('message', ({source, data}) => {"
    " if (source === this.contentWindow && data.height) this.style.height = data.height + 'px'; });"
    " this.contentWindow.postMessage('measure', '*')"
)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        # PackageLoader would need pkg_resources in jinja2 2.11.
        loader=jinja2.FileSystemLoader(str(Path(__file__).parent / "templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        amount=units.count,
        size=units.size,
        duration=units.duration,
        printable=printable,
        shape=units.shape,
        unbroken=lambda text: _BEFORE_A_UNIT.sub("\u00a0", printable(text)),
    )
    environment.globals.update(share=units.share, size=units.size)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def page(template: str, **values: object) -> str:
    return _templates().get_template(template).render(**values)


def framed(document: str, lines: int = 28) -> str:
    """For a notebook: the frame keeps the page's styles and script to itself.

    The page tells the frame its height. A viewer that runs no script keeps room for `lines` lines.
    """
    return (
        f'<iframe title="patchprof" sandbox="allow-scripts" srcdoc="{html.escape(document)}"'
        f' style="width:100%;height:{_MARGINS + _LINE * lines}px;border:0"'
        f' onload="{html.escape(_FIT_FRAME)}"></iframe>'
    )
