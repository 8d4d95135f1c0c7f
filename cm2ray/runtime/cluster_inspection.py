"""What a cluster has, whether it can get what a run asks for, and whether it sees the files."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from cm2ray import storage
from cm2ray.errors import ResourceUnavailableError, UserError
from cm2ray.runtime.hardware import Hardware, plan_hardware
from cm2ray.runtime.interface import RuntimeSettings
from cm2ray.runtime.queueing import WaitPolicy, wait_for_task
from cm2ray.runtime.ray_internals import get_autoscaler_limits
from cm2ray.training.settings import Precision

_RESPONSE_TIMEOUT_SECONDS = 60
_log = logging.getLogger(__name__)

# By the setting that names it, a file that every node must be able to read.
SharedFiles = Mapping[str, str]


class _AccessReport(NamedTuple):
    address: str
    errors: dict[str, str]


def inspect_cluster(
    settings: RuntimeSettings,
    shared_files: SharedFiles,
    concurrency: int | None,
    may_grow: bool,
    on_wait: Callable[[str], None] = _log.info,
) -> Hardware:
    """Fill in what ``settings`` leave open from what the cluster has now, whether busy or not."""

    def wait_for_result(task: Any, resource: str) -> Any:
        return wait_for_task(task, resource, WaitPolicy(settings.wait_seconds), on_wait)

    nodes = _list_responding_nodes(shared_files)
    if not any(node.get("CPU") for node in nodes):
        # An autoscaling cluster may have nothing but a head without CPUs so far.
        probe = _check_access.options(num_cpus=1).remote(shared_files)
        _require_access(wait_for_result(probe, "CPU"), shared_files)
        nodes = _list_responding_nodes(shared_files)
    node_cpus = [node["CPU"] for node in nodes if node.get("CPU")]
    gpu_count = int(sum(node.get("GPU", 0) for node in nodes))
    hardware = plan_hardware(node_cpus, gpu_count, settings, concurrency)
    if not hardware.uses_gpu:
        if settings.precision == "fp16":
            raise UserError("precision=fp16 needs GPUs; on CPUs use fp32 or bf16")
        return hardware

    hardware = _limit_groups(hardware, may_grow)
    gpu_precision = wait_for_result(_probe_gpu.remote(), "GPU")
    if isinstance(gpu_precision, ResourceUnavailableError):
        if settings.device == "gpu":
            raise gpu_precision
        _log.warning("%s. The run uses CPUs.", gpu_precision)
        cpu_settings = replace(settings, device="cpu")
        return inspect_cluster(cpu_settings, shared_files, concurrency, may_grow, on_wait)
    probe = _check_access.options(num_gpus=1).remote(shared_files)
    _require_access(wait_for_result(probe, "GPU"), shared_files)
    return replace(hardware, precision=gpu_precision) if settings.precision == "auto" else hardware


def _limit_groups(hardware: Hardware, may_grow: bool) -> Hardware:
    """Keep as many groups as the most GPUs that the cluster can have will hold."""
    max_gpu_count = hardware.gpu_count
    if may_grow:
        limits = get_autoscaler_limits()
        if not limits:
            # An autoscaler that publishes no limits might provide any number.
            return hardware
        max_gpu_count = max(limits.get("GPU", 0), max_gpu_count)
    if max_gpu_count < hardware.worker_count:
        raise UserError(
            f"device=gpu with {hardware.worker_count} worker(s), but the cluster has at most "
            f"{max_gpu_count} GPUs"
        )
    group_count = min(hardware.group_count, max_gpu_count // hardware.worker_count)
    return replace(hardware, group_count=group_count)


def _list_responding_nodes(shared_files: SharedFiles) -> list[dict[str, float]]:
    """Each node's resources. Ray lists a node as alive for some time after it has gone."""
    driver_node = ray.get_runtime_context().get_node_id()
    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    responding = [resources.pop(driver_node)]
    if not resources:
        return responding
    probes = {
        _check_access.options(label_selector={"ray.io/node-id": node}).remote(shared_files): node
        for node in resources
    }
    finished, pending = ray.wait(
        list(probes), num_returns=len(probes), timeout=_RESPONSE_TIMEOUT_SECONDS
    )
    for probe in pending:
        ray.cancel(probe)
    for probe in finished:
        try:
            report = ray.get(probe)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise UserError(
                f"Another node cannot run cm2ray; install it on all: {cause}"
            ) from error
        except ray.exceptions.RayError:
            continue
        _require_access(report, shared_files)
        responding.append(resources[probes[probe]])
    return responding


def _require_access(report: _AccessReport, shared_files: SharedFiles) -> None:
    if not report.errors:
        return
    setting, error = next(iter(report.errors.items()))
    message = f"{setting}: the node {report.address} cannot read {error}."
    if not storage.is_remote(shared_files[setting]):
        message += " With several nodes, use S3 or a shared mount"
    raise UserError(message)


@ray.remote(num_cpus=0, max_retries=0)
def _check_access(shared_files: SharedFiles) -> _AccessReport:
    errors = {}
    for setting, uri in shared_files.items():
        try:
            if not (storage.exists(uri) or next(storage.list_files(uri), None)):
                errors[setting] = uri
        except OSError as error:
            errors[setting] = str(error)
    return _AccessReport(ray.util.get_node_ip_address(), errors)


@ray.remote(num_cpus=0, num_gpus=1)
def _probe_gpu() -> Precision | ResourceUnavailableError:
    """The GPU's preferred precision, or the reason why torch cannot run a kernel on it."""
    import torch

    from cm2ray.networks.bfloat16 import has_bf16_instructions

    try:
        torch.ones(1, device="cuda").item()
    # A torch build without CUDA raises AssertionError.
    except (RuntimeError, AssertionError) as error:
        address = ray.util.get_node_ip_address()
        return ResourceUnavailableError(
            f"device: Ray lists a GPU on {address} that torch cannot use: {error}"
        )
    return "bf16" if has_bf16_instructions("cuda") else "fp16"
