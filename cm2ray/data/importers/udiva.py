"""UDIVA v0.5 (Palmero et al., 2021): each participant's self-reported personality.

Each task of each person is cut into clips of 128 frames. A person's clips have the same traits.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

import av

from cm2ray import storage
from cm2ray.data.importers.download import Download, read_records
from cm2ray.data.importers.manifest_builder import ManifestBuilder
from cm2ray.data.splits import SPLITS
from cm2ray.errors import UserError, prefix_user_errors, truncate_lines
from cm2ray.signals.containers import open_media
from cm2ray.signals.numbers import parse_frame
from cm2ray.signals.text_encoding import decode_text

TRAITS = {
    "openmindedness": "openmindedness_z",
    "conscientiousness": "conscientiousness_z",
    "extraversion": "extraversion_z",
    "agreeableness": "agreeableness_z",
    "negative_emotionality": "negativeemotionality_z",
}
_TASKS = ("talk", "animals", "ghost", "lego")
_CLIP_SECONDS = 128 / 25

# The ranges of each task in seconds, by session and the task's first letter.
type _TaskRanges = dict[tuple[int, str], list[tuple[float, float]]]


class _Participation(NamedTuple):
    session: int
    camera: int
    person: int


def import_udiva(root: str) -> ManifestBuilder:
    download = Download(root)
    rows: list[dict[str, str]] = []
    notes = []
    missing_videos = []
    for split in SPLITS:
        if (uri := download.find_file(f"sessions_{split}.csv")) is None:
            notes.append(f"sessions_{split}.csv is missing, so there is no {split}.")
            continue
        traits = _read_traits(download, split)
        task_ranges = _read_task_ranges(storage.get_parent(uri))
        for session, camera, person in _read_participations(uri):
            if person not in traits:
                notes.append(
                    f"Participant {person} of {split} has no traits, and stays unlabelled."
                )
            for task in _TASKS:
                name = f"{session:06d}/FC{camera}_{task[0].upper()}.mp4"
                if (video := download.find_file(name)) is None:
                    missing_videos.append(name)
                    continue
                row = {"split": split, "subject": str(person), "task": task, "rgb": video}
                row |= traits.get(person, {})
                if transcript := download.find_file(f"{session:06d}_{task}.srt"):
                    row |= {"transcript": transcript, "transcript_speaker": f"PART.{camera}"}
                clips = _cut_clips(name, video, task_ranges.get((session, task[0])))
                if not clips:
                    notes.append(f"{name} has no {_CLIP_SECONDS} s of its task, and is left out.")
                rows += [row | clip for clip in clips]
    if not rows:
        raise UserError(
            f"{download.root} has no sessions_train.csv with recordings such as 002003/FC1_T.mp4. "
            "Unpack the metadata and the recordings under it"
        )
    if missing_videos:
        notes.append(
            f"{len(missing_videos)} recordings are missing, and are left out:\n"
            f"{truncate_lines(missing_videos, 3)}"
        )
    if download.find_file("defective_segments.json"):
        notes.append("defective_segments.json is not applied.")
    columns = ["clip_id", "split", "subject", "task", *TRAITS, "rgb", "transcript"]
    columns += ["transcript_speaker", "start", "end"]
    return ManifestBuilder(
        columns,
        ["rgb", "transcript"],
        rows,
        list(dict.fromkeys(notes)),
        "cm2ray adapt udiva manifest=",
    )


def _parse_integer(location: str, cell: str) -> int:
    try:
        return parse_frame(cell)
    except ValueError:
        raise UserError(f"{location}: {cell!r} is not a number") from None


def _read_participations(uri: str) -> Iterator[_Participation]:
    for location, record in read_records(uri, ["id", "part.1", "part.2"]):
        session = _parse_integer(location, record["id"])
        for camera in (1, 2):
            person = _parse_integer(location, record[f"part.{camera}"])
            yield _Participation(session, camera, person)


def _read_traits(download: Download, split: str) -> dict[int, dict[str, str]]:
    uri = download.find_file(f"parts_{split}_unmasked.csv") or download.find_file(
        f"parts_{split}.csv"
    )
    if not uri:
        return {}
    traits = {}
    for location, record in read_records(uri, ["id"]):
        values = {trait: record.get(column, "") for trait, column in TRAITS.items()}
        if all(any(map(str.isdigit, value)) for value in values.values()):
            traits[_parse_integer(location, record["id"])] = values
    return traits


def _get_task_letter(uri: str, task: str) -> str:
    if not task:
        raise UserError(f"{uri} has a task with an empty name")
    return task[0].lower()


def _read_task_ranges(directory: str) -> _TaskRanges:
    uri = f"{directory}/task_limits.json"
    if not storage.exists(uri):
        return {}
    with prefix_user_errors(uri):
        text = decode_text(storage.read_bytes(uri))
    try:
        return {
            (int(session), _get_task_letter(uri, task)): [
                (float(start), float(end)) for start, end in ranges
            ]
            for session, tasks in json.loads(text).items()
            for task, ranges in tasks.items()
        }
    except ValueError, TypeError, AttributeError, RecursionError:
        raise UserError(f"{uri} is not of the form {{session: {{task: [[start, end]]}}}}") from None


def _read_duration(uri: str) -> float:
    try:
        with storage.open_for_reading(uri) as path, open_media(path) as container:
            return (container.duration or 0) / av.time_base
    except UserError as error:
        raise UserError(f"{uri}: {error}") from None


def _cut_clips(
    name: str, video_uri: str, ranges: list[tuple[float, float]] | None
) -> list[dict[str, str]]:
    """The ID and range cells of each clip. Without ``ranges``, the entire video is cut."""
    if ranges is None:
        ranges = [(0, _read_duration(video_uri))]
    starts = [
        start + index * _CLIP_SECONDS
        for start, end in ranges
        for index in range(int((end - start) / _CLIP_SECONDS))
    ]
    return [
        {
            "clip_id": f"{name.removesuffix('.mp4')}/{index}",
            "start": f"{start:.2f}",
            "end": f"{start + _CLIP_SECONDS:.2f}",
        }
        for index, start in enumerate(starts)
    ]
