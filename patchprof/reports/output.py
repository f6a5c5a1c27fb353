"""Getting text to a console or a file without losing anything."""

import os
import sys
import uuid
from pathlib import Path


def encodable(text: str, stream: object = None) -> str:
    """`text`, with whatever the console cannot show written as escapes."""
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def emit(text: str, path: str | os.PathLike[str] | None = None) -> None:
    if path is None:
        print(encodable(text), end="")
    else:
        write_whole(path, text)


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """Write a file, and any folders above it. A failure leaves the old file as it was."""
    data = text.encode("utf-8", "backslashreplace")
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe, or else an error
        Path(path).write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"cannot write: {error.strerror}", os.fspath(path)) from error


def wants_color(stream: object) -> bool:
    is_terminal = getattr(stream, "isatty", bool)()
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
