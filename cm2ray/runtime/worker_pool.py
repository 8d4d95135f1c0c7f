"""A run's groups of workers, kept warm from one stage or trial to the next."""

from collections.abc import Callable
from threading import Lock

from cm2ray.errors import ResourceUnavailableError
from cm2ray.runtime.hardware import Hardware
from cm2ray.runtime.queueing import WaitPolicy
from cm2ray.runtime.worker_group import WorkerGroup


class WorkerPool:
    """Each of a search's concurrent trials calls ``run_task`` from a thread of its own."""

    def __init__(self, wait_policy: WaitPolicy, state_directory: str) -> None:
        self._wait_policy = wait_policy
        self._state_directory = state_directory
        self._idle_groups: list[WorkerGroup] = []
        self._busy_groups: set[WorkerGroup] = set()
        self._is_closed = False
        self._lock = Lock()

    @property
    def idle_hardware(self) -> Hardware | None:
        """The size of a group that is free, if there is one."""
        with self._lock:
            return self._idle_groups[-1].hardware if self._idle_groups else None

    def start_group(self, hardware: Hardware) -> None:
        """Start workers in the background, unless the pool has some."""
        with self._lock:
            if not (self._is_closed or self._idle_groups or self._busy_groups):
                self._idle_groups.append(self._create_group(hardware))

    def run_task[R](self, hardware: Hardware, task: Callable[[], R]) -> list[R]:
        """Call ``task`` on every worker of a free group, or of a new one."""
        group = self._acquire_group(hardware)
        try:
            results = group.run_task(task)
        except BaseException:
            group.close()
            with self._lock:
                self._busy_groups.discard(group)
            raise
        with self._lock:
            self._busy_groups.discard(group)
            self._idle_groups.append(group)
        return results

    def release_idle_groups(self, kept_hardware: Hardware | None = None) -> None:
        with self._lock:
            released = [group for group in self._idle_groups if group.hardware != kept_hardware]
            self._idle_groups = [group for group in self._idle_groups if group not in released]
        for group in released:
            group.close()

    def close(self) -> None:
        """A task that is running fails, and no other can start."""
        with self._lock:
            self._is_closed = True
            busy_groups = list(self._busy_groups)
        for group in busy_groups:
            group.close()
        self.release_idle_groups()

    def _acquire_group(self, hardware: Hardware) -> WorkerGroup:
        self.release_idle_groups(kept_hardware=hardware)
        with self._lock:
            if self._is_closed:
                raise ResourceUnavailableError("The run has been stopped")
            group = self._idle_groups.pop() if self._idle_groups else self._create_group(hardware)
            self._busy_groups.add(group)
        return group

    def _create_group(self, hardware: Hardware) -> WorkerGroup:
        return WorkerGroup(hardware, self._wait_policy, self._state_directory)
