"""The product's runtime: Ray Data maps, and Ray Train trains on workers that stay warm."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import ray
import torch
from rich.console import Console

from cm2ray import storage
from cm2ray.networks.bfloat16 import has_bf16_instructions
from cm2ray.runtime.cluster import connect_to_cluster, get_cluster_address, has_cluster, is_embedded
from cm2ray.runtime.cluster_inspection import SharedFiles, inspect_cluster
from cm2ray.runtime.hardware import Hardware
from cm2ray.runtime.interface import MapContext, MapOptions, RuntimeSettings, split_items
from cm2ray.runtime.progress import (
    ProgressReporter,
    report_queueing,
    show_remote_progress,
    start_actor_on_driver_node,
)
from cm2ray.runtime.progress_counter import ProgressCounter
from cm2ray.runtime.queueing import WaitPolicy, wait_for_free_resource
from cm2ray.runtime.ray_errors import find_user_error
from cm2ray.runtime.ray_mapping import map_on_ray, needs_gpu
from cm2ray.runtime.ray_training import train_with_restarts
from cm2ray.runtime.thread_mapping import map_on_threads
from cm2ray.runtime.worker import WorkerSettings, map_slices
from cm2ray.runtime.worker_group import GROUP_ERRORS
from cm2ray.runtime.worker_pool import WorkerPool
from cm2ray.training.job import ReportCallback, TrainingJob
from cm2ray.training.settings import FrozenPrecision, Precision

_MAX_SMALL_CLIP_COUNT = 4096
_log = logging.getLogger(__name__)


class RayRuntime(ExitStack):
    """A ``Runtime``. It connects on first use, so a run with nothing to do starts no Ray.

    ``state_directory`` gets Ray Train's and Tune's own files while they run.
    """

    def __init__(
        self,
        settings: RuntimeSettings,
        console: Console,
        shared_files: SharedFiles,
        state_directory: str,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.console = console
        self.state_directory = state_directory
        self._shared_files = shared_files
        self.on_start: Callable[[dict[str, Any]], None] = lambda description: None

    @cached_property
    def hardware(self) -> Hardware:
        self.enter_context(connect_to_cluster())
        hardware = self.inspect_cluster()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        job_id = ray.get_runtime_context().get_job_id()
        frozen_precision = self._choose_frozen_precision(hardware.precision)
        details = {"frozen_precision": frozen_precision, "nodes": nodes, "driver_job_id": job_id}
        self.on_start(asdict(hardware) | details)
        return hardware

    @cached_property
    def progress_counter(self) -> Any:
        self.start()
        return start_actor_on_driver_node(ProgressCounter)

    @cached_property
    def precision(self) -> Precision:
        may_use_gpu = self.settings.device != "cpu" and (has_cluster() or torch.cuda.device_count())
        if not may_use_gpu and self.settings.precision in ("auto", "fp32"):
            return "fp32"
        return self.hardware.precision

    @property
    def frozen_precision(self) -> FrozenPrecision:
        return self._choose_frozen_precision(self.precision)

    def _choose_frozen_precision(self, precision: Precision) -> FrozenPrecision:
        """Only in the embedded cluster are the workers' CPUs known to be this process's."""
        if self.settings.frozen_precision != "auto":
            return self.settings.frozen_precision
        is_own_machine = is_embedded() or not has_cluster()
        is_automatic_on_cpu = self.settings.precision == "auto" and precision == "fp32"
        if is_automatic_on_cpu and is_own_machine and has_bf16_instructions("cpu"):
            return "bf16"
        return "bf16" if precision == "bf16" else "fp32"

    @cached_property
    def workers(self) -> WorkerPool:
        self.start()
        pool = WorkerPool(WaitPolicy(self.settings.wait_seconds), self.state_directory)
        self.callback(pool.close)
        return pool

    def prepare_workers(self) -> None:
        """Elsewhere Ray Data decodes the clips first, and needs the CPUs that workers reserve."""
        hardware = self.hardware
        if self._is_local:
            self.workers.start_group(hardware)

    @property
    def _is_local(self) -> bool:
        return is_embedded() and not storage.is_remote(self.state_directory)

    def release_workers(self) -> None:
        if "workers" in vars(self):
            self.workers.release_idle_groups()

    def start(self) -> str:
        hardware = self.hardware
        workers = f"{hardware.worker_count} {'GPU' if hardware.uses_gpu else 'CPU'} worker(s)"
        return f"Ray: {workers}, {hardware.precision}, ZeRO {self.settings.zero}"

    def inspect_cluster(self, concurrency: int | None = 1) -> Hardware:
        """Size ``concurrency`` groups of workers for the cluster as it is now."""
        may_grow = bool(get_cluster_address())
        return inspect_cluster(
            self.settings, self._shared_files, concurrency, may_grow, self._print_wait
        )

    def _print_wait(self, description: str) -> None:
        self.console.print(f"  {description}")

    def create_resizer(self, hardware: Hardware) -> Callable[[], Hardware]:
        """A function that sizes the same work for the remaining nodes."""
        settings = replace(
            self.settings,
            device="gpu" if hardware.uses_gpu else "cpu",
            precision=hardware.precision,
        )
        may_grow = bool(get_cluster_address())
        return partial(
            inspect_cluster, settings, self._shared_files, hardware.group_count, may_grow
        )

    def map_batches[T, R](
        self,
        function: Callable[[Sequence[T], MapContext], R],
        items: Sequence[T],
        options: MapOptions,
    ) -> Iterator[R]:
        """A small job runs in processes that exist, since starting Ray Data's would take longer."""
        if not items:
            return
        hardware = self.hardware
        is_small = options.clip_count <= _MAX_SMALL_CLIP_COUNT
        if is_small and options.workload == "decoding" and self._is_local:
            yield from map_on_threads(function, items, options, hardware.cpu_count, self.console)
            return
        group_hardware = self.workers.idle_hardware or (hardware if is_embedded() else None)
        if is_small and options.workload == "network" and group_hardware:
            try:
                yield from self._map_on_workers(function, items, options, group_hardware)
                return
            except GROUP_ERRORS as error:
                if find_user_error(error):
                    raise
                _log.warning("The workers failed, so Ray Data takes over: %s", error)
        self.release_workers()
        resource = "GPU" if needs_gpu(options, hardware) else "CPU"
        wait_for_free_resource(resource, WaitPolicy(self.settings.wait_seconds), self._print_wait)
        with self._show_progress(options) as reporter, report_queueing(self.console, resource):
            yield from map_on_ray(function, items, options, hardware, reporter.add_progress)

    def _show_progress(self, options: MapOptions) -> AbstractContextManager[ProgressReporter]:
        return show_remote_progress(
            self.console, self.progress_counter, options.title, options.clip_count, "clips"
        )

    def _map_on_workers[T, R](
        self,
        function: Callable[[Sequence[T], MapContext], R],
        items: Sequence[T],
        options: MapOptions,
        hardware: Hardware,
    ) -> list[R]:
        slices = split_items(items, hardware.worker_count)
        with self._show_progress(options) as reporter:
            results = self.workers.run_task(
                hardware, partial(map_slices, function, slices, reporter)
            )
        return list(chain.from_iterable(results))

    def run_training_jobs(
        self, jobs: Sequence[TrainingJob], on_restart: Callable[[], None], on_report: ReportCallback
    ) -> None:
        def resize() -> Hardware:
            self.console.print("  A worker failed. Going on from the last checkpoint.")
            on_restart()
            self.hardware = self.create_resizer(self.hardware)()
            return self.hardware

        title = jobs[0].title if len(jobs) == 1 else f"train {len(jobs)} stages"
        step_count = sum(job.spec.step_count for job in jobs)
        progress = show_remote_progress(
            self.console, self.progress_counter, title, step_count, "steps", on_report
        )
        with progress as reporter, report_queueing(self.console):
            worker = WorkerSettings(self.hardware, self.settings, self.state_directory, reporter)
            train_with_restarts(self.workers, jobs, worker, resize)
