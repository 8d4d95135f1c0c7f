"""Recovery from a corrupt file in the cache: discard it, and compute it again."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps

from cm2ray import storage
from cm2ray.errors import CorruptFileError
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.publishing import publish_initial_settings
from cm2ray.pipeline.recording import RunRecorder
from cm2ray.pipeline.run_record import RunRecord
from cm2ray.pipeline.step import Step, StepResult, TrainingStep
from cm2ray.report import terminal
from cm2ray.runtime.ray_errors import find_user_error

_MAX_REPAIRS_PER_FILE = 3
# By directory of per-clip files, the kinds of step that check those files and write missing ones.
_WRITER_KINDS = {"clips": ("store",), "vectors": ("summaries", "prompts"), "sides": ("side",)}


class _CacheRepairedError(CorruptFileError):
    """The records that depended on a corrupt file are removed, so the run can start again."""


def _find_producers(relative_path: str, results: Mapping[Step, StepResult]) -> list[Step]:
    """The finished steps that must run again to restore a file of the cache."""
    directory, _, name = relative_path.partition("/")
    if directory in _WRITER_KINDS:
        return [step for step in results if step.kind in _WRITER_KINDS[directory]]
    if directory == "weights":
        # A step follows its dependencies, so the first that names the file has written it.
        return [step for step, result in results.items() if name in result.model_dump_json()][:1]
    return [step for step in results if name.startswith(f"{step.key}/")]


def _invalidate_file(context: Context, uri: str) -> bool:
    """Remove the file and the records that depend on it. Returns whether there were any."""
    cache_prefix = f"{context.workspace.cache}/"
    if not uri.startswith(cache_prefix):
        return False
    graph = context.graph
    producers = _find_producers(uri.removeprefix(cache_prefix), graph.finished_steps)
    if not producers:
        return False
    # Training on other hardware can give other weights, so what followed from it is invalid too.
    retrained_keys = {step.key for step in producers if isinstance(step, TrainingStep)}
    invalid_steps = list(producers)
    for step in graph.known_steps:
        if any(dependency.key in retrained_keys for dependency in step.dependencies):
            retrained_keys.add(step.key)
            invalid_steps.append(step)
    # Dependents go first, so that an interrupted repair leaves no record without its inputs.
    for step in reversed(invalid_steps):
        storage.remove(graph.get_record_uri(step))
    storage.remove(uri)
    return True


@contextmanager
def open_run(
    contexts: Sequence[Context], command: str, resumed: RunRecord | None
) -> Iterator[RunRecorder]:
    """Lock and record the run, and enter its runtime. Use it inside ``retry_after_repair``."""
    context = contexts[0]
    with (
        context.workspace.open(),
        RunRecorder(contexts, command, resumed) as recorder,
        context.runtime,
    ):
        publish_initial_settings(context)
        try:
            yield recorder
        except Exception as error:
            cause = find_user_error(error)
            if isinstance(cause, CorruptFileError) and _invalidate_file(context, cause.uri):
                raise _CacheRepairedError(cause.uri) from error
            raise


def retry_after_repair[**P, R](run: Callable[P, R]) -> Callable[P, R]:
    @wraps(run)
    def run_with_retries(*arguments: P.args, **options: P.kwargs) -> R:
        repair_counts: Counter[str] = Counter()
        while True:
            try:
                return run(*arguments, **options)
            except _CacheRepairedError as error:
                repair_counts[error.uri] += 1
                if repair_counts[error.uri] > _MAX_REPAIRS_PER_FILE:
                    raise
                terminal.create_console(sys.stdout).print(f"{error}. Computing it again.")

    return run_with_retries
