"""TensorBoard event files. Each epoch has a separate file, which suits both S3 and reruns."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cm2ray import storage

_PREFIX = "events.out.tfevents."
_STEPS_SUFFIX = ".steps"
CURVE_METRICS = ("loss", "val_score", "val_loss")


def sanitize_name(title: str) -> str:
    return re.sub(r"[^\w+]+", "-", title)[:60]


def get_run_directory(root: str, title: str, key: str) -> str:
    return f"{root}/{sanitize_name(title)}-{key[:6]}"


def _write_events(uri: str, summaries: Iterable[tuple[int, Any]]) -> None:
    """``summaries`` has pairs of a position on the x-axis and a summary."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    with storage.open_for_writing(uri) as path:
        writer = RecordWriter(path)
        for step, summary in summaries:
            event = Event(wall_time=time.time(), step=step, summary=summary)
            writer.write(event.SerializeToString())
        writer.close()


def write_epochs(directory: str, history: Sequence[Mapping[str, float]]) -> None:
    """Write the epochs of ``history`` that have no file in ``directory`` yet."""
    existing_files = {name for name, _ in storage.list_files(directory)}
    for metrics in history:
        epoch = int(metrics["epoch"])
        file_name = f"{_PREFIX}{epoch:06d}"
        if file_name in existing_files:
            continue
        from tensorboardX.summary import scalar

        summaries = [(epoch, scalar(key, metrics[key])) for key in CURVE_METRICS if key in metrics]
        _write_events(f"{directory}/{file_name}", summaries)


def write_steps(directory: str, windows: Sequence[Mapping[str, float]]) -> None:
    """Write consecutive windows' metrics to one file, whose name sorts before their epoch's."""
    from tensorboardX.summary import scalar

    summaries = [
        (int(metrics["step"]), scalar(key, value))
        for metrics in windows
        for key, value in metrics.items()
        if key not in ("epoch", "step")
    ]
    finished_epoch_count = int(windows[0]["epoch"]) - 1
    file_name = f"{_PREFIX}{finished_epoch_count:06d}.{int(windows[0]['step']):09d}{_STEPS_SUFFIX}"
    _write_events(f"{directory}/{file_name}", summaries)


def write_finished_stage(
    directory: str, history: Sequence[Mapping[str, float]], windows: Sequence[Mapping[str, float]]
) -> None:
    """Write the curves that ``directory`` lacks, such as those of a stage from the cache."""
    has_steps = any(name.endswith(_STEPS_SUFFIX) for name, _ in storage.list_files(directory))
    if windows and not has_steps:
        write_steps(directory, windows)
    write_epochs(directory, history)


def write_hyperparameters(
    directory: str, values: Mapping[str, object], metrics: Mapping[str, float]
) -> None:
    """Write a trial's hyperparameters and result. TensorBoard infers the columns."""
    from tensorboardX.summary import hparams, scalar

    hyperparameters = {
        key: value if isinstance(value, int | float) else str(value)
        for key, value in values.items()
    }
    _, session_start, _ = hparams(hyperparameters, {})
    summaries = [session_start, *(scalar(key, value) for key, value in metrics.items())]
    # A running TensorBoard reads a directory's files in the order of their names.
    _write_events(f"{directory}/{_PREFIX}result", [(0, summary) for summary in summaries])
