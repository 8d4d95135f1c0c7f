"""A runtime without Ray or DeepSpeed, which runs all work in the calling process on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch import nn

from cm2ray.data.batches import BatchSource
from cm2ray.errors import CorruptFileError, UserError
from cm2ray.runtime.interface import MapContext, MapOptions, RuntimeSettings
from cm2ray.training.engine import Engine
from cm2ray.training.job import ReportCallback, TrainingJob, TrainingSpec, run_training_job
from cm2ray.training.settings import FrozenPrecision, Precision


class InProcessRuntime(AbstractContextManager):
    """A ``Runtime`` and its own ``TrainingHost``. Small updates use it, and so do most tests."""

    def __init__(self, settings: RuntimeSettings) -> None:
        self.precision: Precision = "fp32" if settings.precision == "auto" else settings.precision
        self.frozen_precision: FrozenPrecision = (
            "fp32" if settings.frozen_precision == "auto" else settings.frozen_precision
        )
        self.checkpoint_seconds = settings.checkpoint_seconds
        self.decodes_on_device = settings.decodes_on_device
        self.on_start: Callable[[dict[str, Any]], None] = lambda description: None

    def __exit__(self, *exception_info: object) -> None:
        return None

    def start(self) -> str:
        self.on_start({"precision": self.precision, "frozen_precision": self.frozen_precision})
        return f"In this process: {self.precision}"

    def prepare_workers(self) -> None:
        """There are no workers."""

    def release_workers(self) -> None:
        """There are no workers."""

    def map_batches[T, R](
        self,
        function: Callable[[Sequence[T], MapContext], R],
        items: Sequence[T],
        options: MapOptions,
    ) -> Iterator[R]:
        if items:
            yield function(items, MapContext("cpu", lambda count: None))

    def run_training_jobs(
        self, jobs: Sequence[TrainingJob], on_restart: Callable[[], None], on_report: ReportCallback
    ) -> None:
        for job in jobs:
            try:
                run_training_job(job, self, on_report=on_report)
            except CorruptFileError:
                raise
            except UserError as error:
                raise UserError(f"{job.title}: {error}") from None

    def open_engine(self, module: nn.Module, spec: TrainingSpec) -> AbstractContextManager[Engine]:
        groups_per_step = spec.source.plan.groups_per_step
        return nullcontext(Engine(module, spec.settings, groups_per_step, self.precision))

    def stream_batches(self, source: BatchSource, start: int) -> Iterator[dict[str, np.ndarray]]:
        return source.iterate_batches(start, rank=0, worker_count=1)
