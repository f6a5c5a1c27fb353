import io
import re
import sys
import threading

import pytest

from patchprof.cli import progress

ERASE = "\r\x1b[K"


class Stderr(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.named_the_stage = threading.Event()

    def write(self, text):
        if "sizing" in text:
            self.named_the_stage.set()
        return super().write(text)


@pytest.fixture
def shown(monkeypatch):
    """What stderr holds after a second stage that lasts until it is named there."""
    monkeypatch.setattr(progress, "_PATIENCE", 0.01)

    def run(is_terminal):
        stderr = Stderr(is_terminal)
        monkeypatch.setattr(sys, "stderr", stderr)
        with progress.progress("loading") as stage:
            stage("sizing")
            assert stderr.named_the_stage.wait(60)
        return stderr.getvalue()

    return run


def test_a_log_gets_whole_lines(shown):
    assert re.fullmatch(r"(patchprof: sizing \(\d+ s\)\n)+", shown(is_terminal=False))


def test_a_terminal_gets_one_line_that_is_erased_at_the_end(shown):
    text = shown(is_terminal=True)
    assert text.startswith(ERASE) and text.endswith(ERASE) and "\n" not in text
