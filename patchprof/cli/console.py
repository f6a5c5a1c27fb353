"""The command's own stdout and stderr, whatever a user's code later does to the process's."""

import os
import sys
from contextlib import suppress
from typing import TextIO

from ..reports.escaping import printable
from ..reports.output import encodable, wants_color


class Stream:
    """Writes where `stream` wrote when this was made, even once it is closed or redirected."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream, self.wants_color = stream, wants_color(stream)
        self._encoding = getattr(stream, "encoding", None) or "utf-8"
        self._copy: int | None = None
        is_standard = stream in (sys.__stdout__, sys.__stderr__)
        if stream is not None and is_standard:
            self._original = stream.fileno()
            self._copy, self._file = os.dup(self._original), os.fstat(self._original)

    def write(self, text: str) -> None:
        if self._copy is None:
            print(encodable(text, self._stream), end="", file=self._stream, flush=True)
            return
        for stream in (sys.stdout, self._stream):  # what the user's code printed comes first
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        descriptor = self._copy if self._has_copy() else self._original
        with (
            suppress(BrokenPipeError),  # the reader, such as head, has had enough
            open(descriptor, "w", -1, self._encoding, "backslashreplace", closefd=False) as file,
        ):
            file.write(text)

    def close(self) -> None:
        if self._copy is not None and self._has_copy():
            os.close(self._copy)

    def _has_copy(self) -> bool:
        """A script may close every descriptor, and open a file of its own under that number."""
        try:
            return self._copy is not None and os.path.samestat(os.fstat(self._copy), self._file)
        except OSError:
            return False


class Console:
    def __init__(self) -> None:
        self.out, self._err = Stream(sys.stdout), Stream(sys.stderr)

    def say(self, message: str) -> None:
        with suppress(OSError, ValueError):  # there is nowhere left to complain
            self._err.write(f"patchprof: {message}\n")

    def close(self) -> None:
        self.out.close()
        self._err.close()


def one_line(error: Exception) -> str:
    text = printable(" ".join(str(error).split()))
    if isinstance(error, OSError) and error.filename:
        text = printable(f"{error.filename}: {error.strerror}")
    elif not isinstance(error, ValueError | OSError | ImportError | RuntimeError) or not text:
        text = f"{type(error).__name__}: {text} (--traceback shows where)"
    return text if len(text) <= 500 else f"{text[:460]}... (--traceback shows it all)"
