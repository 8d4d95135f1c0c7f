"""The choice of the runtime that executes a command's steps."""

from collections.abc import Mapping

from rich.console import Console

from cm2ray.config import Settings
from cm2ray.runtime.interface import Runtime, RuntimeSettings


def build_runtime_settings(settings: Settings) -> RuntimeSettings:
    return RuntimeSettings(
        workers=settings.workers,
        zero=settings.zero,
        device=settings.device,
        precision=settings.precision,
        frozen_precision=settings.frozen_precision,
        compile=settings.compile,
        decode=settings.decode,
        checkpoint_seconds=settings.checkpoint_seconds,
        wait_seconds=settings.wait_seconds,
        group_size=settings.train.group_size or settings.train.batch_size,
    )


def create_runtime(
    settings: RuntimeSettings,
    console: Console,
    shared_files: Mapping[str, str],
    state_directory: str,
) -> Runtime:
    """Return the Ray runtime. Tests that are not about Ray replace this function."""
    from cm2ray.runtime.ray_runtime import RayRuntime

    return RayRuntime(settings, console, shared_files, state_directory)


def create_light_runtime(
    settings: RuntimeSettings,
    console: Console,
    shared_files: Mapping[str, str],
    state_directory: str,
) -> Runtime:
    """The user's cluster if there is one, and otherwise this process."""
    from cm2ray.runtime.cluster import get_cluster_address
    from cm2ray.runtime.in_process import InProcessRuntime

    if get_cluster_address() or settings.device == "gpu":
        return create_runtime(settings, console, shared_files, state_directory)
    return InProcessRuntime(settings)
