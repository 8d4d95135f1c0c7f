"""A training job: one stage as any runtime executes it, from its checkpoints to its record."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn
from torch import distributed as dist

from cm2ray import storage
from cm2ray.data.batches import BatchSource
from cm2ray.model.weights import WeightStore
from cm2ray.records import write_record
from cm2ray.signals.settings import ClipFormat
from cm2ray.training import curves
from cm2ray.training.checkpoints import Checkpoints, TrainState
from cm2ray.training.engine import Batch, Engine
from cm2ray.training.loop import Validator, run_training_loop
from cm2ray.training.monitor import StepMetrics
from cm2ray.training.prefetch import prefetch_batches
from cm2ray.training.settings import TrainSettings
from cm2ray.training.step_log import StepLog


class ModuleBuilder(Protocol):
    """What a method provides for a stage."""

    def build_module(self, weights: WeightStore) -> nn.Module:
        """The module to train, the same on every worker."""

    def export_weights(self, trained: dict[str, Tensor], weights: WeightStore) -> dict[str, Any]:
        """Save what the model keeps of the trained weights. Returns fields for the record."""


@dataclass(frozen=True)
class TrainingSpec:
    """``metric_name`` names the validation score. It is empty if the loss selects the epoch."""

    builder: ModuleBuilder
    source: BatchSource
    settings: TrainSettings
    metric_name: str = "val"
    validator: Validator | None = None

    def with_validator(self, validator: Validator | None) -> TrainingSpec:
        """Choose the epoch by events, if there is a ``validator``."""
        if not validator:
            return self
        indices = np.arange(self.source.plan.num_train + self.source.plan.num_val)
        source = replace(self.source, values={**self.source.values, "index": indices})
        return replace(self, source=source, metric_name="val event F1", validator=validator)

    @property
    def step_count(self) -> int:
        return self.source.plan.epochs * self.source.plan.steps_per_epoch

    def describe_epoch(self, metrics: Mapping[str, float]) -> str:
        description = f"epoch {metrics['epoch']}, loss {metrics['loss']:.3f}"
        if "val_score" in metrics and self.metric_name:
            return f"{description}, {self.metric_name} {metrics['val_score']:.1f}%"
        if "val_loss" in metrics:
            return f"{description}, val loss {metrics['val_loss']:.3f}"
        return description


@dataclass(frozen=True)
class TrainingJob:
    spec: TrainingSpec
    title: str
    directory: str
    record_uri: str
    weights_directory: str
    curves_directory: str

    @property
    def checkpoint_directory(self) -> str:
        return f"{self.directory}/checkpoints"


class TrainingHost(Protocol):
    """What a runtime provides to the process that trains."""

    @property
    def checkpoint_seconds(self) -> float: ...

    @property
    def decodes_on_device(self) -> bool: ...

    def open_engine(
        self, module: nn.Module, spec: TrainingSpec
    ) -> AbstractContextManager[Engine]: ...

    def stream_batches(self, source: BatchSource, start: int) -> Iterator[dict[str, np.ndarray]]:
        """This worker's shard of each group, from the position ``start`` to the plan's end."""


class TrainingReport(NamedTuple):
    """Metrics that rank 0 sends to the driver. Only an epoch's report has a ``description``."""

    title: str
    step: int
    metrics: dict[str, float]
    description: str = ""


ReportCallback = Callable[[TrainingReport], None]
StateCallback = Callable[[TrainState], None]


def run_training_job(
    job: TrainingJob,
    host: TrainingHost,
    on_step: StateCallback = lambda state: None,
    on_epoch: StateCallback = lambda state: None,
    on_report: ReportCallback = lambda report: None,
) -> None:
    """All workers call this together. Rank 0 exports the best epoch and writes the record."""
    spec = job.spec
    source = spec.source
    jpeg_formats: dict[str, ClipFormat] = {}
    if host.decodes_on_device:
        source, jpeg_formats = source.defer_jpeg_decoding()
    checkpoints = Checkpoints(job.checkpoint_directory, host.checkpoint_seconds)
    module = spec.builder.build_module(WeightStore(job.weights_directory))
    step_log = StepLog(job.directory, job.curves_directory)
    with closing(step_log), host.open_engine(module, spec) as engine:

        def stream_batches(start: int) -> Iterator[Batch]:
            return prefetch_batches(host.stream_batches(source, start), engine.device, jpeg_formats)

        def log_step_metrics(metrics: StepMetrics) -> None:
            if engine.rank == 0:
                step_log.add_metrics(metrics)
                on_report(TrainingReport(job.title, int(metrics["step"]), metrics))

        def finish_epoch(state: TrainState) -> None:
            if engine.rank == 0:
                metrics = state.history[-1]
                description = spec.describe_epoch(metrics)
                print(f"{job.title}: {description}")
                on_report(TrainingReport(job.title, state.step, metrics, description))
                step_log.flush()
                curves.write_epochs(job.curves_directory, state.history)
            on_epoch(state)

        final_state = run_training_loop(
            engine,
            source.plan,
            stream_batches,
            checkpoints,
            on_step,
            finish_epoch,
            log_step_metrics,
            spec.validator,
        )
    if dist.is_initialized():
        # No worker may still be reading the checkpoints when rank 0 removes them.
        dist.barrier()
    if engine.rank == 0:
        _write_results(job, checkpoints, final_state)


def _write_results(job: TrainingJob, checkpoints: Checkpoints, state: TrainState) -> None:
    spec = job.spec
    best_metrics = state.history[state.best_epoch]
    trained = checkpoints.load_best_weights(state)
    record = spec.builder.export_weights(trained, WeightStore(job.weights_directory))
    record["history"] = state.history
    record["best"] = best_metrics
    record["measure"] = spec.metric_name
    record["note"] = f"kept {spec.describe_epoch(best_metrics)}"
    write_record(job.record_uri, record)
    storage.remove_directory(job.checkpoint_directory)
