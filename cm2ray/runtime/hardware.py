"""Fitting work to a cluster's size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cm2ray.runtime.interface import RuntimeSettings
from cm2ray.training.settings import Precision


@dataclass(frozen=True)
class Hardware:
    """How a run uses the cluster.

    ``group_count`` groups of ``worker_count`` workers may train concurrently, as a search's trials
    do. Their readers reserve no CPU, so workers that have started never wait for another job.
    """

    worker_count: int
    uses_gpu: bool
    precision: Precision
    cpus_per_worker: float
    node_cpus: tuple[float, ...]
    gpu_count: int
    group_count: int = 1

    @property
    def worker_resources(self) -> dict[str, float]:
        return {"CPU": self.cpus_per_worker, "GPU": int(self.uses_gpu)}

    @property
    def cpu_count(self) -> int:
        return int(sum(self.node_cpus))

    @property
    def device_count(self) -> int:
        """How many copies of a network can run at once."""
        return max(self.gpu_count if self.uses_gpu else self.cpu_count, 1)


def plan_hardware(
    node_cpus: Sequence[float],
    gpu_count: int,
    settings: RuntimeSettings,
    concurrency: int | None = 1,
) -> Hardware:
    """Size ``concurrency`` groups of workers. An ``auto`` precision becomes fp32.

    If ``concurrency`` is ``None``, there are as many groups as have a GPU or node for each worker.
    """
    uses_gpu = settings.device == "gpu" or (settings.device == "auto" and gpu_count > 0)
    slot_count = max(gpu_count if uses_gpu else len(node_cpus), 1)
    slots_per_group = max(slot_count // (concurrency or slot_count), 1)
    worker_count = settings.workers or min(slots_per_group, settings.group_size)
    group_count = concurrency or max(slot_count // worker_count, 1)
    workers_per_node = math.ceil(worker_count * group_count / len(node_cpus))
    half_share = min(node_cpus) / workers_per_node / 2
    cpus = _size_gpu_reservation(half_share) if uses_gpu else _size_cpu_reservation(half_share)
    precision = "fp32" if settings.precision == "auto" else settings.precision
    return Hardware(
        worker_count, uses_gpu, precision, cpus, tuple(node_cpus), gpu_count, group_count
    )


def _size_gpu_reservation(half_share: float) -> float:
    """Jobs queue for the GPUs, so a GPU worker needs only one CPU."""
    return min(max(math.floor(half_share * 100) / 100, 0.01), 1)


def _size_cpu_reservation(half_share: float) -> float:
    """CPU workers compute on all of a node's cores, so two jobs' workers must not share a node.

    Just over half of its CPUs ensures that, and leaves the rest to other work.
    """
    # Ray accepts a fraction only below 1.
    if half_share < 1:
        return (math.floor(half_share * 100) + 1) / 100
    return math.floor(half_share) + 1
