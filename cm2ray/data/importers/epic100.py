"""EPIC-KITCHENS-100 (Damen et al., 2022): action recognition.

Clips are cut by their timestamps. The frame columns count re-extracted frames, whose frame rate
differs from that of some videos. The narration is omitted, since it states the label.
"""

from cm2ray.data.importers.download import Download, read_records
from cm2ray.data.importers.manifest_builder import ManifestBuilder
from cm2ray.errors import UserError

_FILES = {"train": "train", "val": "validation", "test": "test_timestamps"}
_COLUMNS = ("narration_id", "participant_id", "video_id", "start_timestamp", "stop_timestamp")
_HEADS = ("verb", "noun")


def import_epic100(root: str) -> ManifestBuilder:
    download = Download(root)
    notes: list[str] = []
    tables = {split: download.find_file(f"EPIC_100_{name}.csv") for split, name in _FILES.items()}
    if not any(tables.values()):
        raise UserError(
            f"{download.root} has neither EPIC_100_train.csv nor EPIC_100_validation.csv; they "
            "come from github.com/epic-kitchens/epic-kitchens-100-annotations"
        )

    class_names = {head: _read_class_names(download, head) for head in _HEADS}
    tail_classes = {head: _read_subset(download, f"tail_{head}s", head, notes) for head in _HEADS}
    unseen_subjects = _read_subset(
        download, "unseen_participant_ids_validation", "participant_id", notes
    )
    rows = []
    for split, uri in tables.items():
        if uri is None:
            notes.append(f"EPIC_100_{_FILES[split]}.csv is missing, so there is no {split}.")
            continue
        heads = () if split == "test" else _HEADS
        required_columns = [*_COLUMNS, *(f"{head}_class" for head in heads)]
        for location, record in read_records(uri, required_columns):
            row = _build_unlabelled_row(download, split, record)
            for head in heads:
                class_id = record[f"{head}_class"]
                if class_id not in class_names[head]:
                    raise UserError(
                        f"{location}: the {head} {class_id} is not in the file of classes"
                    )
                row[head] = class_names[head][class_id]
                if (tail := tail_classes[head]) is not None:
                    row[f"tail_{head}"] = str(int(class_id in tail))
            if unseen_subjects is not None and split == "val":
                row["unseen"] = str(int(row["subject"] in unseen_subjects))
            rows.append(row)
    columns = ["clip_id", "split", "subject", *_HEADS, "rgb", "start", "end"]
    for column in ("tail_verb", "tail_noun", "unseen"):
        if any(column in row for row in rows):
            columns.append(column)
    notes += download.describe_missing_videos(row["rgb"] for row in rows)
    return ManifestBuilder(columns, ["rgb"], rows, notes, "cm2ray adapt epic100 manifest=")


def _build_unlabelled_row(download: Download, split: str, record: dict[str, str]) -> dict[str, str]:
    subject = record["participant_id"]
    video_name = f"{record['video_id']}.MP4"
    return {
        "clip_id": record["narration_id"],
        "split": split,
        "subject": subject,
        "rgb": download.resolve_video(video_name, f"EPIC-KITCHENS/{subject}/videos/{video_name}"),
        "start": record["start_timestamp"],
        "end": record["stop_timestamp"],
    }


def _read_subset(download: Download, name: str, column: str, notes: list[str]) -> set[str] | None:
    """The IDs in an official subset. If its file is missing, append to ``notes`` instead."""
    if uri := download.find_file(f"EPIC_100_{name}.csv"):
        return {record[column] for _, record in read_records(uri, [column])}
    notes.append(f"EPIC_100_{name}.csv is missing, so that subset is not evaluated.")
    return None


def _read_class_names(download: Download, head: str) -> dict[str, str]:
    if (uri := download.find_file(f"EPIC_100_{head}_classes.csv")) is None:
        raise UserError(f"{download.root} lacks EPIC_100_{head}_classes.csv, from the annotations")
    return {record["id"]: record["key"] for _, record in read_records(uri, ["id", "key"])}
