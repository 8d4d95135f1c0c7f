"""Ray Data streams one worker's shard of the batch plan to that worker.

Each worker runs one dataset for an entire stage, validation included. The dataset's rows are
positions in the plan, so it starts wherever a checkpoint ends and never restarts between epochs.
This module imports no torch, so its tasks start quickly.
"""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray.data

from cm2ray import storage
from cm2ray.data.batches import BatchSource
from cm2ray.runtime.ray_internals import ExecutionCallback, create_range_datasource

_BLOCK_BYTES = 24 * 2**20
_MAX_BLOCK_CLIPS = 1024
_PREFETCHED_BLOCKS = 4
_MIN_SCHEDULING_INTERVAL_SECONDS = 0.05


class _ThrottleCallback(ExecutionCallback):
    """Once enough is prefetched, Ray Data's scheduler has no task to wait for, and would spin.

    The scheduler runs in the training worker, where spinning takes a core and the GIL.
    """

    _last_step_time = 0.0

    def on_execution_step(self, executor: object) -> None:
        next_step_time = self._last_step_time + _MIN_SCHEDULING_INTERVAL_SECONDS
        time.sleep(max(next_step_time - time.monotonic(), 0))
        self._last_step_time = time.monotonic()


@dataclass(frozen=True)
class _BlockLoader:
    source: BatchSource
    rank: int
    worker_count: int
    start: int
    groups_per_block: int
    is_remote: bool

    def __call__(self, blocks: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        start = self.start + int(blocks["id"][0]) * self.groups_per_block
        end = min(start + len(blocks["id"]) * self.groups_per_block, self.source.plan.num_groups)
        with ThreadPoolExecutor(storage.NUM_CONNECTIONS) as pool:
            map_rows = pool.map if self.is_remote else map
            return self.source.load_batch(range(start, end), self.rank, self.worker_count, map_rows)


def _select_nodes_with_cpus() -> dict[str, str] | None:
    """A head without CPUs is meant to run no tasks."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    excluded_ids = [node["NodeID"] for node in nodes if not node["Resources"].get("CPU")]
    return {"ray.io/node-id": f"!in({','.join(excluded_ids)})"} if excluded_ids else None


def stream_batches(
    source: BatchSource,
    rank: int,
    worker_count: int,
    start: int,
    reader_count: int,
    is_remote: bool,
) -> Iterator[dict[str, np.ndarray]]:
    shard_size = source.plan.get_shard_size(worker_count)
    shard_bytes = shard_size * source.row_bytes
    groups_per_block = max(min(_BLOCK_BYTES // shard_bytes, _MAX_BLOCK_CLIPS // shard_size), 1)
    block_count = math.ceil((source.plan.num_groups - start) / groups_per_block)

    # A reader that reserved a CPU could wait forever while other jobs' workers hold them all.
    task_options: dict[str, Any] = {
        "num_cpus": 0,
        "compute": ray.data.TaskPoolStrategy(size=reader_count),
        "label_selector": _select_nodes_with_cpus(),
    }
    block_ids = ray.data.read_datasource(
        create_range_datasource(block_count, "id"), override_num_blocks=block_count, **task_options
    )
    context = block_ids.context
    # Each task returns one block, so none waits to hand over more.
    context.target_max_block_size = None
    context.execution_options.preserve_order = True
    memory_limit = _PREFETCHED_BLOCKS * (reader_count + 1) * groups_per_block * shard_bytes
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=memory_limit
    )
    # Slow steps can take longer over one block than the 30 minutes after which Ray Data fails.
    context.execution_no_progress_timeout_s = -1
    context.enable_progress_bars = False
    context.custom_execution_callback_classes.append(_ThrottleCallback)
    loader = _BlockLoader(source, rank, worker_count, start, groups_per_block, is_remote)
    batches = block_ids.map_batches(loader, batch_size=None, **task_options)
    yield from batches.iter_batches(batch_size=shard_size, prefetch_batches=2)
