"""A directory or bucket of recordings, read as a manifest with no labels."""

import posixpath
from collections.abc import Collection, Mapping

from cm2ray import storage
from cm2ray.data.manifest import Manifest
from cm2ray.data.rows import Clip
from cm2ray.errors import UserError
from cm2ray.signals.images import IMAGE_SUFFIXES
from cm2ray.signals.kinds import SensorKind, get_file_kind
from cm2ray.signals.parquet_parts import is_part
from cm2ray.signals.recordings import Recording, Source, is_hidden, is_video, select_video_files

SensorKinds = Mapping[str, SensorKind]


def _find_sensor(directory_name: str, sensors: Collection[str]) -> str | None:
    return next((name for name in sensors if name.casefold() == directory_name.casefold()), None)


def is_parquet_directory(directory: str, kinds: SensorKinds, sensor: str | None) -> bool:
    """Whether ``directory`` holds the parts of a manifest, and no recordings.

    Parquet files are recordings if ``sensor`` or their directory's name says so.
    """
    series_sensors = [name for name, kind in kinds.items() if kind == "series"]
    if sensor in series_sensors or _find_sensor(posixpath.basename(directory), series_sensors):
        return False
    has_parts = False
    for name, _ in storage.list_files(directory):
        is_recording = is_video(name) or _find_sensor(name.partition("/")[0], series_sensors)
        if is_recording and not is_hidden(name):
            return False
        if is_part(name):
            has_parts = True
    return has_parts


def list_clips(directory: str, kinds: SensorKinds, sensor: str | None) -> Manifest:
    """Assign all files to ``sensor``. Without it, ``SENSOR/NAME`` files form one clip per name.

    The clips come from no table, so their row is 0.
    """
    file_names = sorted(name for name, _ in storage.list_files(directory) if not is_hidden(name))
    videos = set(select_video_files(directory, file_names))
    names_by_kind = {
        "video": videos,
        "series": {name for name in file_names if get_file_kind(name) == "series"},
        "audio": {name for name in file_names if get_file_kind(name) == "audio" or is_video(name)},
    }
    sensor = sensor or _infer_only_sensor(directory, file_names, kinds)
    sources: dict[str, dict[str, Source]] = {}
    unassigned_names = []
    for name in file_names:
        subdirectory, _, relative_name = name.partition("/")
        owner = sensor or _find_sensor(subdirectory, kinds)
        if owner and name in names_by_kind[kinds[owner]]:
            clip_id = name if sensor else posixpath.splitext(relative_name)[0]
            clip_sources = sources.setdefault(clip_id, {})
            if other := clip_sources.get(owner):
                raise UserError(f"{directory}/{name} and {other.recording.uri} have the same name")
            clip_sources[owner] = Source(Recording(f"{directory}/{name}", sensor=owner))
        elif not owner and any(name in names_by_kind[kind] for kind in kinds.values()):
            unassigned_names.append(name)
    # Beside the sensors' directories, a table may be a manifest or a note.
    for name in unassigned_names:
        if name in videos or not sources:
            raise UserError(
                f"{directory}/{name}: which sensor is this from? Keep all recordings in "
                f"directories named {', '.join(kinds)}, or name one sensor's directory and add "
                "--sensor"
            )
    if not sources:
        raise UserError(f"{directory} is neither a manifest nor a directory with recordings")
    present_sensors = {name for clip_sources in sources.values() for name in clip_sources}
    manifest = Manifest(
        directory,
        [name for name in kinds if name in present_sensors],
        [Clip(0, clip_id, "", "", "", sources[clip_id], {}) for clip_id in sorted(sources)],
    )
    if unassigned_names:
        manifest.notes.append(
            f"{len(unassigned_names)} files, such as {unassigned_names[0]}, are not scored: they "
            "are in no sensor's directory."
        )
    other_names = (name for name in file_names if name not in videos)
    if images := [name for name in other_names if name.lower().endswith(IMAGE_SUFFIXES)]:
        manifest.notes.append(
            f"{len(images)} images, such as {images[0]}, are not scored: directories of frames "
            "need a manifest."
        )
    return manifest


def _infer_only_sensor(directory: str, file_names: list[str], kinds: SensorKinds) -> str | None:
    """The sensor of all files, unless they lie in a directory for each sensor."""
    subdirectories = {name.partition("/")[0] for name in file_names if "/" in name}
    if any(_find_sensor(name, kinds) for name in subdirectories):
        return None
    if len(kinds) == 1:
        return next(iter(kinds))
    return _find_sensor(posixpath.basename(directory), kinds)
