"""Training jobs on Ray Train's workers, with restarts after a failure."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.runtime.hardware import Hardware
from cm2ray.runtime.ray_errors import find_user_error, is_fatal_error
from cm2ray.runtime.worker import WorkerSettings, run_training_jobs
from cm2ray.runtime.worker_group import GROUP_ERRORS
from cm2ray.runtime.worker_pool import WorkerPool
from cm2ray.training.job import TrainingJob

_log = logging.getLogger(__name__)
_MAX_RESTARTS = 3


def train_with_restarts(
    pool: WorkerPool,
    jobs: Sequence[TrainingJob],
    worker: WorkerSettings,
    resize: Callable[[], Hardware],
) -> None:
    """Retry after a transient failure, until three in a row have brought no new checkpoint.

    A node may have gone, so ``resize`` measures the cluster again before each restart.
    """
    failure_count = 0
    saved_files = _list_saved_files(jobs)
    while True:
        try:
            result, *_ = pool.run_task(worker.hardware, partial(run_training_jobs, jobs, worker))
            break
        except GROUP_ERRORS as error:
            _log.warning("Training failed: %s", error)
            previous_files, saved_files = saved_files, _list_saved_files(jobs)
            failure_count = failure_count + 1 if saved_files == previous_files else 1
            cause = find_user_error(error)
            if (
                failure_count > _MAX_RESTARTS
                or isinstance(cause, UserError)
                or is_fatal_error(cause)
            ):
                raise
            worker = replace(worker, hardware=resize())
    if result:
        raise result


def _list_saved_files(jobs: Sequence[TrainingJob]) -> list[str]:
    """The directory and the checkpoints of the first job that is not finished."""
    job = next((job for job in jobs if not storage.exists(job.record_uri)), jobs[-1])
    names = (name for name, _ in storage.list_files(job.directory) if "/." not in name)
    return [job.directory, *sorted(names)]
