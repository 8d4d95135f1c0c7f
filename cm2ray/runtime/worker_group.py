"""One call of Ray Train, whose workers stay alive and run the driver's tasks one after another."""

import os
import pickle
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from threading import Thread
from typing import Any

import ray
import ray.train
from ray.exceptions import RayError
from ray.train.torch import TorchTrainer
from ray.util.placement_group import remove_placement_group

from cm2ray import storage
from cm2ray.errors import ResourceUnavailableError
from cm2ray.runtime.hardware import Hardware
from cm2ray.runtime.progress import start_actor_on_driver_node
from cm2ray.runtime.queueing import WaitPolicy
from cm2ray.runtime.ray_internals import (
    create_controller_callback,
    is_scheduling_failure,
    list_placement_groups_of,
)
from cm2ray.runtime.rendezvous import build_torch_config
from cm2ray.runtime.storage_options import build_storage_options
from cm2ray.runtime.task_board import TaskBoard, register_controller
from cm2ray.runtime.worker import serve_tasks

_POLL_SECONDS = 0.2
_CLOSE_TIMEOUT_SECONDS = 15

# What `run_task` raises once a worker, Ray Train's controller or the board has failed.
GROUP_ERRORS = (ray.train.TrainingFailedError, RayError)


class WorkerGroup:
    """The workers start in the background. After an error, the group can only be closed."""

    def __init__(self, hardware: Hardware, wait_policy: WaitPolicy, state_directory: str) -> None:
        self.hardware = hardware
        self._wait_policy = wait_policy
        self._state_directory = state_directory
        self._controller: Any = None
        self._board = start_actor_on_driver_node(TaskBoard, hardware.worker_count, max_restarts=0)
        # Ray Train passes this variable to its controller.
        os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(wait_policy.timeout_seconds)
        self._end: Future[None] = Future()
        Thread(target=self._run_until_failure, daemon=True).start()

    def run_task[R](self, task: Callable[[], R]) -> list[R]:
        """Call ``task`` on every worker. Returns the results by rank."""
        request = self._board.run_task.remote([ray.put(task)])
        while not ray.wait([request], timeout=_POLL_SECONDS)[0]:
            if self._end.done():
                self._end.result()
            if not self._controller:
                self._update_controller()
        # Only this run's own processes write these pickles.
        return list(map(pickle.loads, ray.get(request)))

    def close(self) -> None:
        """Ray's calls block if its head has gone, as after a SIGTERM to the process group."""
        thread = Thread(target=self._kill_workers, daemon=True)
        thread.start()
        thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _update_controller(self) -> None:
        """Each attempt to queue has a new one. The last is kept, in case the board fails."""
        with suppress(RayError):
            if handle := ray.get(self._board.get_controller.remote()):
                self._controller = pickle.loads(handle)

    def _kill_workers(self) -> None:
        """They end with their controller, whose reservation Ray Train does not always remove."""
        self._update_controller()
        while not self._end.done():
            if self._controller:
                ray.kill(self._controller)
            wait([self._end], _POLL_SECONDS)
            self._update_controller()
        ray.kill(self._board)
        if self._controller:
            for placement_group in list_placement_groups_of(self._controller):
                remove_placement_group(placement_group)

    def _run_until_failure(self) -> None:
        try:
            while True:
                self._queue_and_fit()
        except BaseException as error:
            self._end.set_exception(error)

    def _queue_and_fit(self) -> None:
        """Returns if the workers' resources did not come free in time, and waiting may go on."""
        hardware = self.hardware
        device = "GPU" if hardware.uses_gpu else "CPU"
        subject = f"No room for {hardware.worker_count} {device} worker(s)"
        deadline = time.monotonic() + self._wait_policy.timeout_seconds
        # The loop resumes from its own checkpoints, so Ray's run state is never reused.
        run_name = uuid.uuid4().hex
        try:
            self._build_trainer(run_name).fit()
        except ray.train.ControllerError as error:
            if not is_scheduling_failure(error.controller_failure):
                raise
            if time.monotonic() < deadline:
                raise ResourceUnavailableError(
                    f"{subject} in the largest cluster that the autoscaler allows. Change workers"
                ) from error
            self._wait_policy.require_further_waiting(
                subject, hardware.worker_resources, hardware.worker_count
            )
        finally:
            with suppress(OSError):
                storage.remove_directory(f"{self._state_directory}/{run_name}")

    def _build_trainer(self, run_name: str) -> TorchTrainer:
        hardware = self.hardware
        scaling_config = ray.train.ScalingConfig(
            num_workers=hardware.worker_count,
            use_gpu=hardware.uses_gpu,
            resources_per_worker=hardware.worker_resources,
            # A CPU worker computes on all of its node's cores.
            placement_strategy="PACK" if hardware.uses_gpu else "SPREAD",
        )
        run_config = ray.train.RunConfig(
            run_name,
            **build_storage_options(self._state_directory),
            failure_config=ray.train.FailureConfig(max_failures=0, controller_failure_limit=0),
            callbacks=[create_controller_callback(partial(register_controller, self._board))],
        )
        return TorchTrainer(
            partial(serve_tasks, self._board, hardware),
            torch_config=build_torch_config(hardware.uses_gpu),
            scaling_config=scaling_config,
            run_config=run_config,
        )
