"""Progress from any process of the cluster to the driver's console."""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError
from rich.console import Console

from cm2ray.report import terminal
from cm2ray.runtime.polling import poll_in_background
from cm2ray.runtime.queueing import describe_blockage

if TYPE_CHECKING:
    from cm2ray.training.job import ReportCallback, TrainingReport

_POLL_SECONDS = 0.5
_POLL_TIMEOUT_SECONDS = 2
_QUEUE_POLL_SECONDS = 3
_POLLS_PER_REMINDER = 10


def start_actor_on_driver_node(
    actor_class: type, *arguments: object, max_restarts: int = -1
) -> Any:
    """Start an actor on the one node that the run cannot outlive."""
    selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    actor = ray.remote(actor_class).options(
        num_cpus=0, max_restarts=max_restarts, label_selector=selector
    )
    return actor.remote(*arguments)


@dataclass(frozen=True)
class ProgressReporter:
    """Reports one task's progress to a ``ProgressCounter``, without waiting."""

    counter: Any
    task_id: int = field(default_factory=time.monotonic_ns)

    def add_progress(self, count: int) -> None:
        self.counter.add_progress.remote(self.task_id, count)

    def set_progress(self, done_count: int, note: str) -> None:
        self.counter.set_progress.remote(self.task_id, done_count, note)

    def add_report(self, report: TrainingReport) -> None:
        """The report is pickled here, so that the actor need not import torch."""
        request = self.counter.add_report.remote(self.task_id, pickle.dumps(report))
        if report.description:
            # The worker may exit after an epoch, which would lose a request that is not yet sent.
            ray.wait([request], timeout=_POLL_TIMEOUT_SECONDS)


@contextmanager
def receive_progress(
    counter: Any, on_progress: Callable[[int, str], None], on_report: ReportCallback
) -> Iterator[ProgressReporter]:
    """Pass on what any process gives the reporter. The callbacks run in another thread."""
    reporter = ProgressReporter(counter)
    requests: list[Any] = []

    def receive_updates() -> None:
        # A request that timed out is kept, because its response has reports.
        if not requests:
            requests.append(counter.pop_updates.remote(reporter.task_id))
        if not ray.wait(requests, timeout=_POLL_TIMEOUT_SECONDS)[0]:
            return
        done_count, note, reports = ray.get(requests.pop())
        for report in reports:
            on_report(pickle.loads(report))
        on_progress(done_count, note)

    with poll_in_background(receive_updates, _POLL_SECONDS, RayError):
        yield reporter
    with suppress(RayError):
        # The first call may only complete an earlier request.
        for _ in range(1 + len(requests)):
            receive_updates()


@contextmanager
def show_remote_progress(
    console: Console,
    counter: Any,
    title: str,
    total_count: int,
    unit: str,
    on_report: ReportCallback = lambda report: None,
) -> Iterator[ProgressReporter]:
    with terminal.show_progress(console, title, unit) as update_progress:

        def show_progress(done_count: int, note: str) -> None:
            update_progress(min(done_count, total_count), total_count, note)

        with receive_progress(counter, show_progress, on_report) as reporter:
            yield reporter


@contextmanager
def report_queueing(console: Console, map_resource: str | None = None) -> Iterator[None]:
    """Print what this job waits for, every 30 s while other jobs keep it queued."""
    blocked_count = 0

    def check_queue() -> None:
        nonlocal blocked_count
        description = describe_blockage(map_resource)
        blocked_count = blocked_count + 1 if description else 0
        if blocked_count % _POLLS_PER_REMINDER == 2:
            console.print(f"  {description}")

    # The check blocks while the cluster's head is unreachable.
    with poll_in_background(check_queue, _QUEUE_POLL_SECONDS, RayError, _POLL_TIMEOUT_SECONDS):
        yield
