"""Metrics of the optimizer steps, measured in windows without waiting for the device."""

import math
import resource
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cm2ray.training.engine import Batch, Engine

WINDOW_STEPS = 10

# ``epoch`` and ``step`` locate a window's last step. All other keys start with ``step/``.
StepMetrics = dict[str, float]


class _DeviceTimestamp:
    """The time at which the device completes the work that has been submitted so far."""

    def __init__(self, device: torch.device) -> None:
        self.host_seconds = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def is_reached(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def get_seconds_since(self, start: "_DeviceTimestamp") -> float:
        if start._event is None or self._event is None:
            return self.host_seconds - start.host_seconds
        return start._event.elapsed_time(self._event) / 1000


@dataclass
class _OpenWindow:
    start: _DeviceTimestamp
    wait_seconds: float = 0.0
    step_count: int = 0
    # The loss and its terms for each group, on the device.
    losses: list[dict[str, Tensor]] = field(default_factory=list)


@dataclass(frozen=True)
class _ClosedWindow:
    """``copied_values`` are valid once the device has reached ``end``."""

    position: dict[str, float]
    start: _DeviceTimestamp
    end: _DeviceTimestamp
    clip_count: float
    host_values: dict[str, float]
    copied_values: dict[str, Tensor]

    def read_metrics(self) -> StepMetrics:
        values = {name: value.item() for name, value in self.copied_values.items()}
        values["clips_per_second"] = self.clip_count / self.end.get_seconds_since(self.start)
        values |= self.host_values
        # Under fp16, a step that overflows has an infinite gradient norm and is skipped.
        metrics = {f"step/{name}": value for name, value in values.items() if math.isfinite(value)}
        return self.position | metrics


def _get_peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class StepMonitor:
    """Runs an engine's steps. A window ends every ``WINDOW_STEPS`` steps, and with its epoch."""

    def __init__(
        self, engine: Engine, clips_per_step: float, on_metrics: Callable[[StepMetrics], None]
    ) -> None:
        self._engine = engine
        self._clips_per_step = clips_per_step
        self._on_metrics = on_metrics
        self._window: _OpenWindow | None = None
        self._closed_windows: deque[_ClosedWindow] = deque()

    def run_step(
        self,
        batches: Iterable[Batch],
        learning_rate_factor: float,
        *,
        epoch: int,
        step: int,
        ends_epoch: bool,
    ) -> Tensor:
        """``epoch`` and ``step`` count from 1. Returns the loss, on the device."""
        engine = self._engine
        window = self._window = self._window or _OpenWindow(_DeviceTimestamp(engine.device))
        ends_window = ends_epoch or step % WINDOW_STEPS == 0
        loss = engine.step(
            _time_batches(batches, window), learning_rate_factor, measures_gradient=ends_window
        )
        window.step_count += 1
        window.losses += engine.group_losses
        if ends_window:
            self._close_window(window, {"epoch": epoch, "step": step}, learning_rate_factor)
        self._report_completed_windows()
        return loss

    def flush(self) -> None:
        """Report all closed windows. Call it where the loop waits for the device in any case."""
        if self._closed_windows:
            self._closed_windows[-1].end.wait()
        self._report_completed_windows()

    def _close_window(
        self, window: _OpenWindow, position: dict[str, float], learning_rate_factor: float
    ) -> None:
        engine = self._engine
        device_values = {
            name: torch.stack([losses[name] for losses in window.losses]).float().mean()
            for name in window.losses[0]
        }
        device_values["gradient_norm"] = engine.gradient_norm
        copied_values = {
            name: value.to("cpu", non_blocking=True) for name, value in device_values.items()
        }
        end = _DeviceTimestamp(engine.device)
        host_values = {
            "learning_rate": engine.settings.lr * learning_rate_factor,
            "data_wait_seconds": window.wait_seconds / window.step_count,
            "peak_memory_gib": _get_peak_memory_bytes(engine.device) / 2**30,
        }
        if engine.settings.new_lr:
            host_values["new_learning_rate"] = engine.settings.new_lr * learning_rate_factor
        clip_count = window.step_count * self._clips_per_step
        self._closed_windows.append(
            _ClosedWindow(position, window.start, end, clip_count, host_values, copied_values)
        )
        self._window = None

    def _report_completed_windows(self) -> None:
        while self._closed_windows and self._closed_windows[0].end.is_reached():
            self._on_metrics(self._closed_windows.popleft().read_metrics())


def _time_batches(batches: Iterable[Batch], window: _OpenWindow) -> Iterator[Batch]:
    start_seconds = time.perf_counter()
    for batch in batches:
        window.wait_seconds += time.perf_counter() - start_seconds
        yield batch
        start_seconds = time.perf_counter()
