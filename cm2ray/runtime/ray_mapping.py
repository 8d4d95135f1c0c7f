"""``map_batches`` on Ray Data. This module imports no torch, so decoding tasks start quickly."""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray.data

from cm2ray.runtime.hardware import Hardware
from cm2ray.runtime.interface import MapContext, MapOptions, split_items

_DECODING_TASKS_PER_CPU = 4
_MAX_RECORDINGS_PER_TASK = 64
_MAX_CLIPS_PER_TASK = 2048


def _encode_block(value: object) -> pa.Table:
    """A block of one row. Only this run's own processes write and read these pickles."""
    return pa.table({"value": pa.array([pickle.dumps(value)], pa.large_binary())})


def _decode_blocks(table: pa.Table) -> list[Any]:
    return [pickle.loads(value) for value in table["value"].to_pylist()]


class _MapTask:
    def __init__(self, function: Callable[[Any, MapContext], object], context: MapContext) -> None:
        self._function = function
        self._context = context

    def __call__(self, blocks: pa.Table) -> pa.Table:
        results = [self._function(items, self._context) for items in _decode_blocks(blocks)]
        return pa.concat_tables(map(_encode_block, results))


def _count_slices(item_count: int, options: MapOptions, hardware: Hardware) -> int:
    match options.workload:
        case "decoding":
            min_count = _DECODING_TASKS_PER_CPU * hardware.cpu_count
            return max(min_count, item_count // _MAX_RECORDINGS_PER_TASK)
        case "network":
            clips_per_round = hardware.device_count * _MAX_CLIPS_PER_TASK
            return hardware.device_count * math.ceil(options.clip_count / clips_per_round)
        case "model":
            return item_count


def needs_gpu(options: MapOptions, hardware: Hardware) -> bool:
    return hardware.uses_gpu and options.workload != "decoding"


def map_on_ray[T, R](
    function: Callable[[Sequence[T], MapContext], R],
    items: Sequence[T],
    options: MapOptions,
    hardware: Hardware,
    add_progress: Callable[[int], None],
) -> Iterator[R]:
    slices = split_items(items, _count_slices(len(items), options, hardware))
    slice_count = len(slices)
    dataset = ray.data.from_arrow(list(map(_encode_block, slices)))
    # By default Ray Data fails once no task has ended for 30 minutes. These may take longer.
    dataset.context.execution_no_progress_timeout_s = -1
    uses_gpu = needs_gpu(options, hardware)
    context = MapContext("cuda" if uses_gpu else "cpu", add_progress)
    arguments: dict[str, Any] = {"fn": _MapTask(function, context)}
    if options.workload == "model":
        max_size = min(options.max_workers or hardware.device_count, slice_count)
        pool = ray.data.ActorPoolStrategy(
            min_size=1,
            max_size=max_size,
            initial_size=min(max_size, hardware.device_count),
            max_tasks_in_flight_per_actor=1,
        )
        arguments = {"fn": _MapTask, "fn_constructor_args": (function, context), "compute": pool}
    results = dataset.map_batches(
        **arguments, batch_size=None, batch_format="pyarrow", num_cpus=1, num_gpus=int(uses_gpu)
    )
    result_count = 0
    for table in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        result_count += len(table)
        yield from _decode_blocks(table)
    assert result_count == slice_count, f"got {result_count} of {slice_count} results"
