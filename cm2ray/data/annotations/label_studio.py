"""Label Studio's JSON export, with labels of audio, of time series or of a video's timeline."""

import re
from functools import partial
from typing import Any
from urllib.parse import unquote

from pydantic import Field

from cm2ray.data.annotations.json_validation import JsonModel, validate_json
from cm2ray.data.annotations.tiers import StatedAnnotations, Tier, get_base_name
from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError
from cm2ray.signals.kinds import get_file_kind

_RANGE_TYPES = ("labels", "timeserieslabels", "timelinelabels")
_FRAME_RATE_KEYS = ("fps", "framerate", "frame_rate")
# Label Studio puts eight hexadecimal digits before the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class _Result(JsonModel):
    type: str = ""
    from_name: str = ""
    value: dict[str, Any] = Field(default_factory=dict)

    @property
    def is_time_range(self) -> bool:
        """The labels of a text have offsets in characters, and those of an image have none."""
        has_range = "start" in self.value or "ranges" in self.value
        return self.type in _RANGE_TYPES and has_range and "text" not in self.value


class _Submission(JsonModel):
    """One annotator's results for a task, which Label Studio calls an annotation."""

    id: str = ""
    was_cancelled: bool = False
    result: list[_Result]


class _Task(JsonModel):
    id: str = ""
    data: dict[str, Any]
    annotations: list[_Submission]


class _Range(JsonModel):
    start: float
    end: float


class _Region(JsonModel):
    ranges: list[_Range]
    labels: list[str]


class _VideoSettings(JsonModel):
    frame_rate: float


def parse_label_studio(document: object, frame_rate: float | None) -> list[Tier]:
    """A tier for each task, submission and control tag. Its name has the parts that differ."""
    values = document if isinstance(document, list) else [document]
    if not values or not all(isinstance(value, dict) and "data" in value for value in values):
        raise UserError(
            "it is JSON, but neither a BORIS project nor a Label Studio export with tasks. In "
            "Label Studio, export as JSON and not as JSON-MIN"
        )
    tiers = []
    for number, value in enumerate(values, start=1):
        task = validate_json(_Task, value, f"Label Studio's task {number}")
        task_parts = (f"task {task.id or number}",) if len(values) > 1 else ()
        tiers += _list_task_tiers(task, task_parts, frame_rate)
    return tiers


def _list_task_tiers(
    task: _Task, task_parts: tuple[str, ...], frame_rate: float | None
) -> list[Tier]:
    recordings = _list_recordings(task)
    submissions = [submission for submission in task.annotations if not submission.was_cancelled]
    if not submissions:
        return [Tier(task_parts, _reject_unannotated_task, recordings)]
    tiers = []
    for number, submission in enumerate(submissions, start=1):
        parts = task_parts
        if len(submissions) > 1:
            parts += (f"annotation {submission.id or number}",)
        results_by_tag: dict[str, list[_Result]] = {}
        for result in submission.result:
            if result.is_time_range:
                results_by_tag.setdefault(result.from_name, []).append(result)
        for tag, results in results_by_tag.items():
            read = partial(_read_results, task, results, frame_rate)
            tiers.append(Tier((*parts, tag), read, recordings))
        if not results_by_tag:
            read = partial(_read_without_ranges, submission)
            tiers.append(Tier(parts, read, recordings, is_empty=True))
    return tiers


def _list_recordings(task: _Task) -> list[str]:
    """Each file's name with and without an upload's prefix. A URL may have it in its query."""
    names = []
    for value in task.data.values():
        if not isinstance(value, str):
            continue
        for part in re.split("[?&]", value):
            name = get_base_name(unquote(part.removeprefix("d=")))
            if get_file_kind(name):
                names += [name, _UPLOAD_PREFIX.sub("", name)]
    return names


def _reject_unannotated_task() -> StatedAnnotations:
    raise UserError("the Label Studio task of this recording has no submitted annotation")


def _read_without_ranges(submission: _Submission) -> StatedAnnotations:
    if not submission.result:
        return StatedAnnotations([])
    types = ", ".join(sorted({result.type for result in submission.result}))
    return StatedAnnotations([], [f"it has no events: its results ({types}) are no time ranges"])


def _read_results(
    task: _Task, results: list[_Result], frame_rate: float | None
) -> StatedAnnotations:
    warnings: list[str] = []
    if results[0].type != "timelinelabels":
        return StatedAnnotations([item for result in results for item in _read_region(result)])
    if task_frame_rate := _find_frame_rate(task):
        frame_rate = task_frame_rate
    elif frame_rate:
        warnings.append(
            f"its frames are read at the recording's {frame_rate:.6g} fps. If the Video tag had "
            "another frameRate, add that to the task's data as fps"
        )
    else:
        raise UserError(
            "its ranges are in frames; add the Video tag's frameRate to its data as fps"
        )
    # Frames count from 1, and a range includes its last frame.
    annotations = [
        Annotation((first - 1) / frame_rate, last / frame_rate, label)
        for result in results
        for first, last, label in _read_region(result)
    ]
    return StatedAnnotations(annotations, warnings)


def _find_frame_rate(task: _Task) -> float | None:
    for key, value in task.data.items():
        if key.casefold() in _FRAME_RATE_KEYS:
            settings = validate_json(_VideoSettings, {"frame_rate": value}, "the task's data")
            if settings.frame_rate <= 0:
                raise UserError(f"the task's {key} must be above 0, not {value}")
            return settings.frame_rate
    return None


def _read_region(result: _Result) -> list[Annotation]:
    """An annotation for each range and label, in the unit of the file."""
    start = result.value.get("start")
    if isinstance(start, str) and re.search(r"\d[-:/]\d", start):
        raise UserError(
            f"its times are dates or times of day, such as {start!r}. Label the series with a "
            "timeColumn of seconds from its first sample"
        )
    fields = {
        "ranges": result.value.get("ranges", [result.value]),
        "labels": result.value.get(result.type) or [""],
    }
    region = validate_json(_Region, fields, f"a result of {result.from_name!r}")
    for bounds in region.ranges:
        if bounds.end < bounds.start:
            raise UserError(f"a range ends at {bounds.end:g}, before its start at {bounds.start:g}")
    return [
        Annotation(bounds.start, bounds.end, label)
        for bounds in region.ranges
        for label in region.labels
    ]
