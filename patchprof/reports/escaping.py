"""Users' names stay text in every format."""

import re

_MARKDOWN = re.compile(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))")
_RST = re.compile(r"([\\`*|<:]|_(?![^\W_]))")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"},
    "*": "{*}",  # the line break of the row above would take it for its own option
}


def printable(text: str) -> str:
    """Control characters written out, so that they cannot steer a terminal or break a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\1", printable(text))


def rst(text: str) -> str:
    """A cell is parsed as a document, so a leading mark could open a list or a directive."""
    escaped = _RST.sub(r"\\\1", printable(text))
    opens_a_block = re.match(r"[^\w\\(]|\(?\w+[.)](\s|$)|_", escaped)
    return f"\\ {escaped}" if opens_a_block else escaped


def latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in printable(text))


def csv_cell(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
