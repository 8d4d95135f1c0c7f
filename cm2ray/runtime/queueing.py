"""Waiting for CPUs and GPUs on a cluster that other jobs use too. Ray's scheduler is the queue."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from cm2ray.errors import ResourceUnavailableError
from cm2ray.runtime import ray_internals

# Without ``wait_seconds``, a run waits this long for nodes that the cluster does not have.
_AUTOSCALING_TIMEOUT_SECONDS = 900
_POLL_SECONDS = 2

Demand = Mapping[str, float]


@dataclass(frozen=True)
class WaitPolicy:
    """``seconds`` is the setting ``wait_seconds``. If it is ``None``, a run stays queued."""

    seconds: float | None

    @property
    def timeout_seconds(self) -> float:
        return self.seconds or _AUTOSCALING_TIMEOUT_SECONDS

    def require_further_waiting(self, subject: str, bundle: Demand, bundle_count: int = 1) -> None:
        """Call this after ``timeout_seconds``. It raises unless other work holds the resources."""
        if self.seconds is None and _count_bundles(bundle) >= bundle_count:
            return
        raise ResourceUnavailableError(
            f"{subject} came free in {self.timeout_seconds:g} s. `ray status` shows what the "
            "cluster waits for. Change workers or device, or raise wait_seconds"
        )


def _count_bundles(bundle: Demand) -> int:
    """How many times the cluster's nodes could hold ``bundle`` if they were idle."""
    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return sum(
        int(min(node.get(name, 0) / amount for name, amount in bundle.items() if amount) + 1e-6)
        for node in nodes
    )


def describe_wait(demand: Demand) -> str:
    """What a request for ``demand`` waits for, and which jobs have reserved resources."""
    available = ray.available_resources()
    total = ray.cluster_resources()
    names = [name for name in ("CPU", "GPU") if demand.get(name)]
    requested = " and ".join(f"{demand[name]:g} {name}(s)" for name in names)
    free = " and ".join(
        f"{available.get(name, 0):g} of {total.get(name, 0):g} {name}(s)" for name in names
    )
    description = f"Waiting for {requested}. The cluster has {free} free."
    if holders := ray_internals.list_other_reserving_jobs():
        description += f" In use by Ray job {', '.join(holders)}."
    return description


def wait_for_task(
    task: Any, resource: str, policy: WaitPolicy, on_wait: Callable[[str], None]
) -> Any:
    """The result of a task that needs one of ``resource``. ``on_wait`` is called if it queues."""
    demand = {resource: 1}
    is_queued = ray.available_resources().get(resource, 0) < 1
    start_time = time.monotonic()
    while not ray.wait([task], timeout=min(_POLL_SECONDS, policy.timeout_seconds))[0]:
        if is_queued:
            on_wait(describe_wait(demand))
            is_queued = False
        if time.monotonic() - start_time >= policy.timeout_seconds:
            try:
                policy.require_further_waiting(f"No {resource}", demand)
            except ResourceUnavailableError:
                ray.cancel(task)
                raise
            start_time = time.monotonic()
    return ray.get(task)


def wait_for_free_resource(
    resource: str, policy: WaitPolicy, on_wait: Callable[[str], None]
) -> None:
    """Ray Data would wait silently, and without a limit."""
    if ray.available_resources().get(resource, 0) < 1:
        task = _do_nothing.options(num_cpus=int(resource == "CPU"), num_gpus=int(resource == "GPU"))
        wait_for_task(task.remote(), resource, policy, on_wait)


def describe_blockage(map_resource: str | None) -> str:
    """Why this job's workers, or its tasks that need ``map_resource``, cannot start. Or nothing."""
    if demand := ray_internals.get_pending_reservation():
        return describe_wait(demand)
    if map_resource:
        reserved = ray_internals.get_reserved_by_other_jobs().get(map_resource, 0)
        if reserved and ray.cluster_resources().get(map_resource, 0) - reserved < 1:
            return describe_wait({map_resource: 1})
    return ""


@ray.remote
def _do_nothing() -> None:
    pass
