"""Choosing the device, the replicas and the threads that the settings leave open."""

from collections.abc import Mapping
from dataclasses import replace

from cm2ray.errors import UserError
from cm2ray.serve.settings import ServeSettings

# Processes do not contend for Python's lock as threads do, but each holds a copy of the model.
_MAX_DEFAULT_CPU_REPLICAS = 4


def _choose_device(settings: ServeSettings, resources: Mapping[str, float]) -> str:
    if settings.device != "auto":
        return settings.device
    return "gpu" if resources.get("GPU") else "cpu"


def size_for_shared_cluster(
    settings: ServeSettings, resources: Mapping[str, float]
) -> ServeSettings:
    """Other jobs need the cluster too, and it may grow, so its size is no default and no limit."""
    device = _choose_device(settings, resources)
    return replace(
        settings, device=device, replicas=settings.replicas or 1, threads=settings.threads or 1
    )


def size_for_machine(settings: ServeSettings, resources: Mapping[str, float]) -> ServeSettings:
    """Divide the embedded cluster's ``resources`` among the replicas."""
    device = _choose_device(settings, resources)
    cpu_count = int(resources["CPU"])
    gpu_count = int(resources.get("GPU", 0))
    max_default_count = gpu_count if device == "gpu" else _MAX_DEFAULT_CPU_REPLICAS
    default_count = min(cpu_count // (settings.threads or 1), max_default_count)
    replicas = settings.replicas or max(default_count, 1)
    threads = settings.threads or max(cpu_count // replicas, 1)
    if device == "gpu" and replicas > gpu_count:
        raise UserError(
            f"{replicas} replica(s) need a GPU each, and this machine has {gpu_count}. "
            "Lower --replicas, or give --device cpu"
        )
    if replicas * threads > cpu_count:
        raise UserError(
            f"{replicas} replica(s) of {threads} thread(s) need more than this machine's "
            f"{cpu_count} CPU(s). Lower --replicas or --threads"
        )
    return replace(settings, device=device, replicas=replicas, threads=threads)
