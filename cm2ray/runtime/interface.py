"""What the pipeline needs of whatever executes its work."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Protocol

from cm2ray.training.settings import FrozenPrecision, Precision

if TYPE_CHECKING:
    from cm2ray.training.job import ReportCallback, TrainingJob

_VALUES_PER_BATCH = {"cpu": 2_000_000, "cuda": 40_000_000}
_MAX_BATCH_SIZE = 64


@dataclass(frozen=True)
class RuntimeSettings:
    """The settings that decide where and how work runs. ``group_size`` bounds the worker count."""

    workers: int | None
    zero: int
    device: Literal["auto", "cpu", "gpu"]
    precision: Literal["auto"] | Precision
    compile: Literal["auto"] | bool
    decode: Literal["auto", "readers", "device"]
    checkpoint_seconds: float
    wait_seconds: float | None
    group_size: int
    frozen_precision: Literal["auto"] | FrozenPrecision = "auto"

    @property
    def decodes_on_device(self) -> bool:
        """``auto`` means the readers, because nvJPEG upsamples chroma differently from libjpeg.

        A model would otherwise train on other pixels than it predicts from.
        """
        return self.decode == "device"


@dataclass(frozen=True)
class MapOptions:
    """``title`` and ``clip_count`` are shown as progress.

    ``workload`` is one of:

    - ``decoding``: many small tasks that take no GPU and import no torch.
    - ``network``: few large tasks, because each one loads a network.
    - ``model``: one item at a time, on up to ``max_workers`` processes that keep the function.
    """

    title: str
    clip_count: int
    workload: Literal["decoding", "network", "model"]
    max_workers: int | None = None


@dataclass(frozen=True)
class MapContext:
    """A mapped function's device, and a callback that counts finished clips."""

    device: str
    add_progress: Callable[[int], None]

    def get_batch_size(self, input_shape: Sequence[int]) -> int:
        batch_size = _VALUES_PER_BATCH[self.device] // math.prod(input_shape)
        return min(max(batch_size, 1), _MAX_BATCH_SIZE)


def split_items[T](items: Sequence[T], slice_count: int) -> list[Sequence[T]]:
    """Up to ``slice_count`` consecutive slices, none of them empty."""
    slice_count = min(max(slice_count, 1), len(items))
    size, remainder = divmod(len(items), slice_count)
    bounds = (index * size + min(index, remainder) for index in range(slice_count + 1))
    return [items[start:end] for start, end in pairwise(bounds)]


class Runtime(AbstractContextManager, Protocol):
    """Leaving the context releases whatever the runtime started.

    ``on_start`` gets a description of the resources, with both precisions, once it has them.
    """

    on_start: Callable[[dict[str, Any]], None]

    @property
    def precision(self) -> Precision:
        """Training's precision. It is part of each training step's cache key."""

    @property
    def frozen_precision(self) -> FrozenPrecision:
        """The precision in which a frozen backbone encodes the training clips."""

    def start(self) -> str:
        """Acquire the resources if that has not happened yet, and describe them."""

    def prepare_workers(self) -> None:
        """Training will follow, so its workers may start in the background."""

    def release_workers(self) -> None:
        """Give back the resources that idle workers hold."""

    def map_batches[T, R](
        self,
        function: Callable[[Sequence[T], MapContext], R],
        items: Sequence[T],
        options: MapOptions,
    ) -> Iterator[R]:
        """Call ``function`` on consecutive slices of ``items``, and yield the results in no order.

        The function, the items and the results must be picklable.
        """

    def run_training_jobs(
        self, jobs: Sequence[TrainingJob], on_restart: Callable[[], None], on_report: ReportCallback
    ) -> None:
        """Train each job in turn and write its record. ``on_restart`` may raise to stop.

        ``on_report`` is called in this process, possibly from another thread.
        """
