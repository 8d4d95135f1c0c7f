"""The actor through which the driver gives tasks to a group of Ray Train workers.

This module imports no torch, so the actor starts quickly.
"""

import asyncio
from typing import Any

import ray


def register_controller(board: Any) -> None:
    """Call this in Ray Train's controller, so that the driver can end it."""
    # The board would import Ray Train to unpickle the handle.
    board.set_controller.remote(ray.cloudpickle.dumps(ray.get_runtime_context().current_actor))


class TaskBoard:
    """Every worker runs each task, and the next is posted only after all have answered."""

    def __init__(self, worker_count: int) -> None:
        self._tasks: list[asyncio.Queue[list[Any]]] = [asyncio.Queue() for _ in range(worker_count)]
        self._results: list[asyncio.Queue[bytes]] = [asyncio.Queue() for _ in range(worker_count)]
        self._controller = b""

    async def run_task(self, task: list[Any]) -> list[bytes]:
        """``task`` holds an object reference. In a list, Ray does not resolve it in this actor."""
        for queue in self._tasks:
            queue.put_nowait(task)
        return [await queue.get() for queue in self._results]

    async def take_task(self, rank: int) -> list[Any]:
        return await self._tasks[rank].get()

    async def put_result(self, rank: int, result: bytes) -> None:
        self._results[rank].put_nowait(result)

    async def set_controller(self, controller: bytes) -> None:
        self._controller = controller

    async def get_controller(self) -> bytes:
        return self._controller
