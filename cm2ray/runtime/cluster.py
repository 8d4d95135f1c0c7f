"""Joining a Ray cluster, or starting a private one."""

import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from cm2ray.errors import UserError
from cm2ray.processors import THREAD_VARIABLES, count_cores
from cm2ray.runtime import ray_internals
from cm2ray.runtime.environment import override_environment
from cm2ray.termination import defer_sigterm, exit_on_sigterm

# Set in every process of the embedded cluster, to a private directory that is removed with it.
EMBEDDED_DIRECTORY_VARIABLE = "CM2RAY_EMBEDDED_DIRECTORY"
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

# Without these Ray reports usage, and finds its address by opening a socket towards 8.8.8.8.
_PRIVACY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_IB_DISABLE": "1",
}
_EMBEDDED_SYSTEM_CONFIG = {
    # An idle process that outlives a short stage saves the next import of torch.
    "idle_worker_killing_time_threshold_ms": 90_000,
    # With no dashboard nothing reads these, and each wake-up stalls all of a step's threads.
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
}
WORKER_DEFAULTS = {
    "OPENCV_FOR_THREADS_NUM": "1",
    # Huge pages spare PyTorch a page fault for every 4 KB of each large tensor.
    "THP_MEM_ALLOC_ENABLE": "1",
    # glibc would return a step's tensors to the system, and fault them in again in the next step.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20),
    **THREAD_VARIABLES,
}
_TRAIN_DEFAULTS = {
    # Tune leaves Ctrl-C to us, and writes none of its own logs.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
}


def get_cluster_address() -> str | None:
    """The address of the user's cluster, if there is one."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def has_cluster() -> bool:
    """Whether ``connect_to_cluster`` would use an existing cluster, instead of starting one."""
    return bool(ray.is_initialized() or get_cluster_address())


def is_embedded() -> bool:
    """Whether this process is in the private cluster that a command started on this machine."""
    return EMBEDDED_DIRECTORY_VARIABLE in os.environ


@contextmanager
def connect_to_cluster() -> Iterator[None]:
    """Use the cluster that this process is in, or the one in ``RAY_ADDRESS``, or start one."""
    with ExitStack() as stack:
        stack.enter_context(exit_on_sigterm())
        stack.enter_context(override_environment(_TRAIN_DEFAULTS | dict(os.environ)))
        if not ray.is_initialized():
            if address := get_cluster_address():
                stack.callback(_shut_down_ray)
                _join_cluster(address)
            else:
                stack.enter_context(_start_embedded_cluster())
        yield


def _get_worker_variables() -> dict[str, str]:
    return {name: os.getenv(name, value) for name, value in WORKER_DEFAULTS.items()}


def _shut_down_ray() -> None:
    with defer_sigterm():
        ray.shutdown(wait_for_processes=True)


def _join_cluster(address: str) -> None:
    if address.startswith("ray://"):
        raise UserError(f"RAY_ADDRESS is {address}, but Ray Client is not supported: submit a job")
    try:
        with defer_sigterm(), ray_internals.disable_signal_handlers():
            ray.init(address, runtime_env={"env_vars": _get_worker_variables()})
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(
            f"Cannot join the Ray cluster in RAY_ADDRESS ({address}): {error}"
        ) from None


@contextmanager
def _remove_new_sessions_on_exit() -> Iterator[None]:
    """Ray leaves its session directory behind, and names it after the driver's process ID."""
    root = Path(ray_internals.get_default_ray_temp_dir())
    pattern = f"session_*_{os.getpid()}"
    existing_sessions = set(root.glob(pattern))
    try:
        yield
    finally:
        for session in set(root.glob(pattern)) - existing_sessions:
            shutil.rmtree(session, ignore_errors=True)


def _get_embedded_worker_variables(temporary_directory: str) -> dict[str, str]:
    default_kernel_cache = f"{tempfile.gettempdir()}/torchinductor_{os.getuid()}"
    return _get_worker_variables() | {
        "HOME": str(Path.home()),
        # Ray Train asks for a dashboard. With none here, it would try the last `ray start` cluster.
        "RAY_API_SERVER_ADDRESS": "local",
        # This node is never drained, so the watcher's process is not needed.
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        # A killed worker cannot remove its temporary files. Compiled kernels outlive the run.
        "TMPDIR": temporary_directory,
        "TORCHINDUCTOR_CACHE_DIR": os.getenv("TORCHINDUCTOR_CACHE_DIR", default_kernel_cache),
    }


@contextmanager
def _start_embedded_cluster() -> Iterator[None]:
    variables = _PRIVACY_VARIABLES | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        tempfile.TemporaryDirectory(prefix="cm2ray-", ignore_cleanup_errors=True) as directory,
        override_environment(variables | {EMBEDDED_DIRECTORY_VARIABLE: directory}),
        ray_internals.use_loopback_address(),
        _remove_new_sessions_on_exit(),
    ):
        # Unless this file is in its home directory, Ray's dashboard process queries three clouds'
        # metadata services. No setting turns that off. Workers get the real home directory.
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        worker_variables = _get_embedded_worker_variables(directory)
        ray_internals.reset_token_cache()
        try:
            with (
                defer_sigterm(),
                override_environment({"HOME": directory}),
                ray_internals.disable_signal_handlers(),
            ):
                ray.init(
                    "local",
                    num_cpus=count_cores(),
                    include_dashboard=False,
                    runtime_env={"env_vars": worker_variables},
                    _system_config=_EMBEDDED_SYSTEM_CONFIG,
                )
            yield
        finally:
            _shut_down_ray()
            ray_internals.reset_token_cache()
