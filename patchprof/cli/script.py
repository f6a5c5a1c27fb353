"""Running a script, module, folder or zip file in this process, as ``python`` would."""

import builtins
import importlib.util
import os
import pkgutil
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType
from typing import Any

INTERRUPTED = 130


class Script:
    """Making one sets `sys.path` as Python would, and checks that there is something to run."""

    def __init__(self, command: list[str], is_module: bool) -> None:
        if not command:
            raise ValueError("name the script to run, as in: patchprof run train.py --epochs 1")
        self._command, self._is_module = command, is_module
        self.was_interrupted = False
        self.error: BaseException | None = None  # that which ended it
        if is_module:
            self.folder = os.getcwd()
        elif not os.path.exists(command[0]):
            raise ValueError(f"there is no script {command[0]}; for a module, add -m")
        else:
            self._path = os.path.join(os.getcwd(), command[0])  # Python does not tidy it either
            self._archive = pkgutil.get_importer(self._path)
            beside = os.path.dirname(os.path.realpath(self._path))
            self.folder = self._path if self._archive else beside
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            sys.path[0] = self.folder
        if is_module and importlib.util.find_spec(command[0].partition(".")[0]) is None:
            raise ValueError(f"there is no module {command[0]!r}")
        if not is_module and self._archive and not self._archive.find_spec("__main__"):
            raise ValueError(f"{command[0]} holds no __main__.py to run")

    def run(self) -> int:
        """Returns the exit status that Python would give. The script stays as ``__main__``."""
        interpreter = sys.orig_argv[: max(len(sys.orig_argv) - len(sys.argv), 1)]
        interpreter = interpreter[:-1] if interpreter[-1:] == ["-m"] else interpreter
        sys.orig_argv = [*interpreter, *["-m"] * self._is_module, *self._command]
        sys.argv = ["-m", *self._command[1:]] if self._is_module else list(self._command)
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        for alias in {"__main__", "__mp_main__"} & sys.modules.keys():
            sys.modules[alias] = main
        try:
            exec(self._load(vars(main)), vars(main))
        except SystemExit as exit:
            return _status_of(exit)
        except BaseException as error:
            uncaught = error  # its hook must not run as if it were handling it
        else:
            return 0
        self.error, self.was_interrupted = uncaught, isinstance(uncaught, KeyboardInterrupt)
        return _call_excepthook(uncaught)

    def _load(self, names: dict[str, Any]) -> CodeType:
        if self._is_module or self._archive:
            spec = self._spec()
            loader: Any = spec.loader
            names.update(__file__=spec.origin, __cached__=spec.cached, __loader__=loader)
            names.update(__package__=spec.parent, __spec__=spec)
            if self._is_module:
                sys.argv[0] = str(spec.origin)
            return loader.get_code(spec.name)
        is_compiled = self._path.endswith(".pyc")
        loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", self._path)
        names.update(__file__=self._path, __cached__=None, __loader__=loader)
        if is_compiled:
            return loader.get_code("__main__")
        # The loader would leave a __pycache__, which Python does not for a script.
        return compile(loader.get_data(self._path), self._path, "exec", dont_inherit=True)

    def _spec(self) -> ModuleSpec:
        name = self._command[0]
        if not self._is_module:
            spec = self._archive.find_spec("__main__")  # type: ignore[union-attr]
        elif (spec := importlib.util.find_spec(name)) and spec.submodule_search_locations:
            spec = importlib.util.find_spec(name := f"{name}.__main__")
        if spec is None:
            raise SystemExit(f"{sys.executable}: No module named {name}")
        return spec


def _status_of(exit: SystemExit) -> int:
    if exit.code is None or isinstance(exit.code, int):
        return int(exit.code or 0)
    with suppress(OSError, ValueError):  # the script may have closed it
        print(exit.code, file=sys.stderr)
    return 1


def _call_excepthook(error: BaseException) -> int:
    details = sys.last_type, sys.last_value, sys.last_traceback = _without_our_frames(error)
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    try:
        sys.excepthook(*details)
    except SystemExit as exit:
        return _status_of(exit)
    except BaseException as second:
        print("Error in sys.excepthook:", file=sys.stderr)
        sys.__excepthook__(*_without_our_frames(second))
        print("\nOriginal exception was:", file=sys.stderr)
        sys.__excepthook__(*details)
    return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1


def _without_our_frames(error: BaseException) -> tuple[type[BaseException], BaseException, Any]:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return type(error), error.with_traceback(frames), frames
