"""What a Ray Train worker does: run the driver's tasks, such as training jobs under DeepSpeed."""

import gc
import math
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import ray.train
import torch
from ray.train.torch import get_device
from torch import distributed as dist
from torch import nn

from cm2ray import storage
from cm2ray.data.batches import BatchSource
from cm2ray.errors import CorruptFileError, UserError
from cm2ray.processors import count_cores
from cm2ray.runtime.batch_streaming import stream_batches
from cm2ray.runtime.cluster import is_embedded
from cm2ray.runtime.hardware import Hardware
from cm2ray.runtime.interface import MapContext, RuntimeSettings
from cm2ray.runtime.progress import ProgressReporter
from cm2ray.training.checkpoints import TrainState
from cm2ray.training.engine import Engine, compile_networks
from cm2ray.training.job import TrainingJob, TrainingSpec, run_training_job
from cm2ray.training.zero import ZeroEngine, import_deepspeed

_PROGRESS_INTERVAL_SECONDS = 0.25
_MIN_STEPS_TO_COMPILE = 5000


class _TrialPrunedError(Exception):
    """Ends a trial on all its workers at the same epoch."""


@dataclass(frozen=True)
class WorkerSettings:
    """Where and how the workers train. It is their ``TrainingHost``.

    ``state_directory`` holds Ray's own files. In a search, rank 0 gives ``should_prune`` the
    history after each epoch.
    """

    hardware: Hardware
    settings: RuntimeSettings
    state_directory: str
    progress_reporter: ProgressReporter
    should_prune: Callable[[list[dict[str, float]]], bool] | None = None

    @property
    def checkpoint_seconds(self) -> float:
        return self.settings.checkpoint_seconds

    @property
    def decodes_on_device(self) -> bool:
        return self.settings.decodes_on_device

    def should_compile(self, step_count: int) -> bool:
        """Compiling takes minutes, and ZeRO 3's hooks would cut the graph at every layer."""
        if self.settings.compile != "auto":
            return self.settings.compile
        is_supported = self.hardware.uses_gpu and self.settings.zero < 3
        return is_supported and step_count >= _MIN_STEPS_TO_COMPILE

    @contextmanager
    def open_engine(self, module: nn.Module, spec: TrainingSpec) -> Iterator[Engine]:
        if self.should_compile(spec.step_count):
            compile_networks(module)
            # Under compile=auto, a graph that cannot be built is logged and runs uncompiled.
            torch._dynamo.config.suppress_errors = self.settings.compile == "auto"
        engine = ZeroEngine(
            module,
            spec.settings,
            spec.source.plan.groups_per_step,
            self.hardware.precision,
            get_device(),
            self.settings.zero,
        )
        try:
            yield engine
        except _TrialPrunedError, UserError:
            # The workers may outlive these errors.
            engine.close()
            raise
        engine.close()

    def stream_batches(self, source: BatchSource, start: int) -> Iterator[dict[str, np.ndarray]]:
        worker_count = dist.get_world_size()
        is_remote = storage.is_remote(self.state_directory)
        if is_embedded() and not (self.hardware.uses_gpu or is_remote):
            # Ray Data's readers would only take turns with this worker on the same cores.
            return source.iterate_batches(start, dist.get_rank(), worker_count)
        all_workers = worker_count * self.hardware.group_count
        return stream_batches(
            source,
            dist.get_rank(),
            worker_count,
            start,
            reader_count=max(self.hardware.cpu_count // all_workers, 1),
            is_remote=is_remote,
        )


def serve_tasks(board: Any, hardware: Hardware) -> None:
    """Ray Train's training function. It ends only with an error, or when the driver kills it."""
    rank = dist.get_rank()
    torch.set_num_threads(_count_threads(hardware))
    # A group that started early imports while the driver decodes.
    import_deepspeed(get_device())
    # The collector need not visit the libraries' objects again.
    gc.freeze()
    while True:
        [reference] = ray.get(board.take_task.remote(rank))
        task = ray.get(reference)
        ray.get(board.put_result.remote(rank, pickle.dumps(task())))
        # The next stage must not find this one's tensors in memory.
        del task
        gc.collect()


def map_slices[T, R](
    function: Callable[[Sequence[T], MapContext], R],
    slices: Sequence[Sequence[T]],
    reporter: ProgressReporter,
) -> list[R]:
    """The results for this worker's share of ``slices``."""
    context = MapContext(get_device().type, reporter.add_progress)
    own_slices = slices[dist.get_rank() :: dist.get_world_size()]
    return [function(items, context) for items in own_slices]


def run_training_jobs(jobs: Sequence[TrainingJob], worker: WorkerSettings) -> UserError | None:
    """A single worker returns its ``UserError``, and so stays warm for the next trial."""
    # Restarted workers skip the jobs that were finished before.
    pending_jobs = [job for job in jobs if not storage.exists(job.record_uri)]
    for job in pending_jobs:
        try:
            _run_job(job, jobs, worker)
        except CorruptFileError:
            # Only the worker that reads the file raises it, so it must fail the entire group.
            raise
        except UserError as error:
            titled_error = UserError(f"{job.title}: {error}")
            if dist.get_world_size() == 1:
                return titled_error
            # The other workers may be waiting for this one in a collective operation.
            raise titled_error from None
    return None


def _run_job(job: TrainingJob, all_jobs: Sequence[TrainingJob], worker: WorkerSettings) -> None:
    job_index = [other.record_uri for other in all_jobs].index(job.record_uri)
    earlier_step_count = sum(earlier.spec.step_count for earlier in all_jobs[:job_index])
    patience = job.spec.settings.patience
    last_report_time = 0.0

    def report_step(state: TrainState) -> None:
        nonlocal last_report_time
        if dist.get_rank() or time.monotonic() - last_report_time <= _PROGRESS_INTERVAL_SECONDS:
            return
        last_report_time = time.monotonic()
        notes = [job.title] if len(all_jobs) > 1 else []
        if state.history:
            notes.append(job.spec.describe_epoch(state.history[-1]))
        worker.progress_reporter.set_progress(earlier_step_count + state.step, ", ".join(notes))

    def report_epoch(state: TrainState) -> None:
        if worker.should_prune:
            decision = [dist.get_rank() == 0 and worker.should_prune(state.history)]
            dist.broadcast_object_list(decision)
            # A trial that has reached its end is finished, whatever its rank among the others.
            is_last_epoch = state.step == job.spec.step_count
            if decision[0] and not (is_last_epoch or state.should_stop_early(patience)):
                raise _TrialPrunedError

    with suppress(_TrialPrunedError):
        run_training_job(
            job, worker, report_step, report_epoch, worker.progress_reporter.add_report
        )


def _count_threads(hardware: Hardware) -> int:
    """Workers compute on all of a node's cores, since readers are mostly idle."""
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    core_count = int(min(node["Resources"].get("CPU", 1), count_cores()))
    all_workers = hardware.worker_count * hardware.group_count
    workers_per_node = math.ceil(all_workers / len(hardware.node_cpus))
    local_worker_count = max(ray.train.get_context().get_local_world_size(), workers_per_node)
    return max(core_count // local_worker_count, 1)
