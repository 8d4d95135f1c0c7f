"""A stage's step metrics in the cache and in TensorBoard.

They contain timings, so they are stored beside the stage's record, which is deterministic.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from cm2ray.records import read_record, write_record
from cm2ray.training import curves
from cm2ray.training.monitor import StepMetrics

_FILE_NAME = "step_metrics.json"
_WRITE_INTERVAL_SECONDS = 30


def read_step_metrics(stage_directory: str) -> list[StepMetrics]:
    """Empty if the file is missing or corrupt."""
    record = read_record(f"{stage_directory}/{_FILE_NAME}")
    return record["windows"] if record else []


class StepLog:
    """Writes in a thread, and seldom, because each write to S3 is a request."""

    def __init__(self, stage_directory: str, curves_directory: str) -> None:
        self._uri = f"{stage_directory}/{_FILE_NAME}"
        self._curves_directory = curves_directory
        self._written_windows = read_step_metrics(stage_directory)
        self._new_windows: list[StepMetrics] = []
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._last_write_seconds = time.monotonic()

    def add_metrics(self, metrics: StepMetrics) -> None:
        self._new_windows.append(metrics)
        is_due = time.monotonic() - self._last_write_seconds >= _WRITE_INTERVAL_SECONDS
        if is_due and (self._pending_write is None or self._pending_write.done()):
            self._start_write()

    def flush(self) -> None:
        if self._new_windows:
            self._start_write()
        self._wait_for_write()

    def close(self) -> None:
        self._executor.shutdown()

    def _wait_for_write(self) -> None:
        if self._pending_write:
            self._pending_write.result()

    def _start_write(self) -> None:
        self._wait_for_write()
        self._pending_write = self._executor.submit(self._write_windows, self._new_windows)
        self._new_windows = []
        self._last_write_seconds = time.monotonic()

    def _write_windows(self, windows: list[StepMetrics]) -> None:
        # A resumed stage repeats the steps that followed its checkpoint.
        first_step = windows[0]["step"]
        earlier_windows = [
            metrics for metrics in self._written_windows if metrics["step"] < first_step
        ]
        self._written_windows = earlier_windows + windows
        write_record(self._uri, {"windows": self._written_windows})
        curves.write_steps(self._curves_directory, windows)
