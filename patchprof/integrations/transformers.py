"""A callback for the Trainer of the transformers library."""

from typing import Any

from ..capture import callers
from ..extras import require
from .meter import MeteredCallback

__all__ = ["PatchprofCallback"]

_transformers = require("transformers")


class PatchprofCallback(MeteredCallback, _transformers.TrainerCallback):  # type: ignore[name-defined]
    """Logs measured FLOPs a step, FLOP/s, MFU and HFU with the Trainer's own logs."""

    _wrapped: Any = None  # the Trainer whose epochs are watched

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._meter.reset()
        # A callback is not handed its Trainer.
        receivers = (callers.receiver(frame) for frame in callers.frames())
        trainer = next((r for r in receivers if isinstance(r, _transformers.Trainer)), None)
        if trainer is not None:
            handler = trainer.callback_handler  # the loggers must come after us to see our keys
            handler.callbacks = sorted(handler.callbacks, key=lambda other: other is not self)
            self._watch_for_errors(trainer)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._meter.begin_step(kwargs["model"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._meter.end_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" in logs or "train_runtime" in logs:
            metrics = self._meter.metrics() or {}
            logs.update(metrics)
            state.log_history[-1].update(metrics)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._meter.abandon()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._unwrap()
        self._meter.end_run()

    def _unwrap(self) -> None:
        if self._wrapped is not None:
            del self._wrapped._run_epoch
            self._wrapped = None

    def _watch_for_errors(self, trainer: Any) -> None:
        """The Trainer tells no callback of an exception, which would leave a profile running."""
        self._unwrap()
        run_epoch = getattr(trainer, "_run_epoch", None)
        if run_epoch is None or "_run_epoch" in vars(trainer):
            return

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return run_epoch(*args, **kwargs)
            except BaseException:
                self._meter.abandon()
                self._unwrap()
                raise

        trainer._run_epoch, self._wrapped = run, trainer
