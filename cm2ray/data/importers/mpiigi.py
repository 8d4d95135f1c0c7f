"""MPIIGroupInteraction (Müller et al., 2018), with the 14 bodily behaviors of MultiMediate.

Its clips are already cut. The sample lists' times refer to the full recordings, and are unused.
"""

from cm2ray.data.importers.download import Download, read_records
from cm2ray.data.importers.manifest_builder import ManifestBuilder
from cm2ray.data.splits import SPLITS
from cm2ray.errors import UserError

BEHAVIORS = (
    *("settle", "legs_crossed", "groom", "hand_mouth", "fold_arms", "leg_movement", "scratch"),
    *("gesture", "hand_face", "adjusting_clothing", "fumble", "shrug", "stretching"),
    "smearing_hands",
)
_COLUMNS = ("sample_id", "rec_no", "subject_pos")


def import_mpiigi(root: str) -> ManifestBuilder:
    download = Download(root)
    rows = []
    notes = []
    for split in SPLITS:
        if (uri := download.find_file(f"{split}_samples.csv")) is None:
            notes.append(f"{split}_samples.csv is missing, so there is no {split}.")
            continue
        required_columns = _COLUMNS if split == "test" else (*_COLUMNS, *BEHAVIORS)
        for location, record in read_records(uri, required_columns):
            if not record["sample_id"].isdecimal():
                raise UserError(f"{location}: sample_id is {record['sample_id']!r}, not a number")
            name = f"clips_{split}/{int(record['sample_id']):05d}-video.mp4"
            row = {
                "clip_id": f"{split}/{record['sample_id']}",
                "split": split,
                "subject": f"{record['rec_no']}/{record['subject_pos']}",
                "rgb": download.resolve_video(name, name),
            }
            rows.append(row | {label: record.get(label, "") for label in BEHAVIORS})
    if not rows:
        raise UserError(f"{download.root} has neither train_samples.csv nor val_samples.csv")
    notes += download.describe_missing_videos(row["rgb"] for row in rows)
    return ManifestBuilder(
        ["clip_id", "split", "subject", "rgb", *BEHAVIORS],
        ["rgb"],
        rows,
        notes,
        "cm2ray adapt mpiigi manifest=",
    )
