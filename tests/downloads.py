"""Small made-up downloads of CM3T's three data sets, in their real layouts."""

import json
from pathlib import Path

import av
import numpy as np

RATE = 22_050


def write_recording(
    path, levels, pitches=None, fps=10, sound_codec="aac", delay=0, layout="stereo"
):
    """Second n has the grey level ``levels[n]`` and a tone of ``pitches[n]`` Hz."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", "mp4" if str(path).endswith("MP4") else None) as container:
        # Recordings with equal bytes would count as one clip in several splits.
        container.metadata["comment"] = Path(path).parent.name + Path(path).name
        video = container.add_stream("libx264", fps) if levels else None
        sound = container.add_stream(sound_codec, RATE, layout=layout) if pitches else None
        if video:
            video.cctx.width, video.cctx.height = 48, 32
            for number, level in enumerate(np.repeat(levels, fps)):
                frame = av.VideoFrame.from_ndarray(np.full((32, 48), level, np.uint8), "gray")
                frame.pts = number + delay * fps
                container.mux(video.encode(frame))
            container.mux(video.encode())
        if sound:
            wave = 0.4 * np.sin(2 * np.pi * np.cumsum(np.repeat(pitches, RATE)) / RATE)
            frame = av.AudioFrame.from_ndarray(
                np.float32([wave] * sound.cctx.channels), "fltp", layout
            )
            frame.sample_rate, frame.pts = RATE, 0
            container.mux(sound.encode(frame))
            container.mux(sound.encode())
    return str(path)


def table(path, *rows, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows), encoding)


def epic(root):
    """The picture shows the verb, and only the sound the noun."""
    table(root / "notes/EPIC_100_verb_classes.csv", ("id", "key"), (0, "take"), (1, "put"))
    table(root / "notes/EPIC_100_noun_classes.csv", ("id", "key"), (0, "tap"), (1, "pan:frying"))
    table(root / "notes/EPIC_100_tail_verbs.csv", ["verb"], [1])
    table(root / "notes/EPIC_100_tail_nouns.csv", ["noun"], [1])
    table(
        root / "notes/EPIC_100_unseen_participant_ids_validation.csv", ["participant_id"], ["P18"]
    )
    header = [
        "narration_id",
        "participant_id",
        "video_id",
        "narration_timestamp",
        "start_timestamp",
    ]
    header += [
        "stop_timestamp",
        "start_frame",
        "stop_frame",
        "narration",
        "verb_class",
        "noun_class",
    ]
    videos = {
        "train": ["P01_01", "P02_101"],
        "validation": ["P01_11", "P18_01"],
        "test_timestamps": ["P01_12"],
    }
    for name, ids in videos.items():
        rows, seconds = [header], range(16 if name == "train" else 4)
        for video in ids:
            path = root / f"EPIC-KITCHENS/{video[:3]}/videos/{video}.MP4"
            write_recording(
                path,
                [60 + 130 * (n % 2) for n in seconds],
                [300 + 2000 * (n // 2 % 2) for n in seconds],
            )
            for n in reversed(seconds):
                times = f"00:00:{n:02d}.10", f"00:00:{n:02d}.90", 60 * n + 6, 60 * n + 54
                rows.append(
                    [f"{video}_{n}", video[:3], video, "", *times, "said", n % 2, n // 2 % 2]
                )
        table(
            root / f"notes/EPIC_100_{name}.csv", *(r[: 8 if "test" in name else None] for r in rows)
        )


def udiva(root):
    """A person's traits follow the brightness of their picture. One of them never speaks."""
    traits = [
        "OPENMINDEDNESS",
        "CONSCIENTIOUSNESS",
        "EXTRAVERSION",
        "AGREEABLENESS",
        "NEGATIVEEMOTIONALITY",
    ]
    for split, pairs in {"train": [(2, 7), (8, 3)], "val": [(1, 6)], "test": [(9, 4)]}.items():
        folder, sessions = root / f"metadata_{split}", {f"{a:03d}{b:03d}": (a, b) for a, b in pairs}
        rows = [(int(session), *people, "Spanish") for session, people in sessions.items()]
        table(
            folder / f"sessions_{split}.csv",
            ("ID", "PART.1", "PART.2", "LANGUAGE"),
            *rows,
            encoding="utf-8-sig",
        )
        header, people = (
            ["ID", *(f"{trait}_Z" for trait in traits)],
            [p for pair in pairs for p in pair],
        )
        scores = [
            [person, *((person - 5) / 2 * sign for sign in (1, -1, 1, -1, 1))] for person in people
        ]
        if split != "train":
            table(folder / f"parts_{split}_unmasked.csv", header, *scores)
            scores = [[person, *[""] * 5] for person in people]
        table(folder / f"parts_{split}.csv", header, *scores)
        limits = {session: {"talk": [[0.5, 17]]} for session in sessions}
        (folder / "task_limits.json").write_text(json.dumps(limits))
        for session, seated in sessions.items():
            for camera, person in enumerate(seated, start=1):
                path = (
                    root / f"{split}/recordings/talk_recordings_{split}/{session}/FC{camera}_T.mp4"
                )
                write_recording(
                    path, [25 * person] * 18, [300 + 100 * (n % 7) for n in range(18)], fps=5
                )
            cues = (
                f"{n + 1}\n00:00:{5 * n + 1:02d},000 --> 00:00:{5 * n + 3:02d},000\n"
                "PART.1: ¿qué tal?\n"
                for n in range(3)
            )
            path = root / f"{split}/transcriptions/{session}/{session}_talk.srt"
            path.parent.mkdir(parents=True)
            path.write_text("\n".join(cues), "utf-8-sig")


BEHAVIOURS = [
    "Settle",
    "Legs crossed",
    "Groom",
    "Hand-mouth",
    "Fold arms",
    "Leg movement",
    "Scratch",
]
BEHAVIOURS += [
    "Gesture",
    "Hand-face",
    "Adjusting clothing",
    "Fumble",
    "Shrug",
    "Stretching",
    "Smearing hands",
]


def mpiigi(root):
    """Bright clips have the first two behaviours, dark ones the last, grey ones none."""
    header = ["sample_id", "rec_no", "subject_pos", "start_time", "end_time", *BEHAVIOURS]
    flags = {30: [0] * 13 + [1], 120: [0] * 14, 220: [1, 1] + [0] * 12}
    for recording, (split, count) in enumerate({"train": 18, "val": 6}.items()):
        rows, folder = (
            [header],
            root / f"clips_{split}" / ("clips_train" if split == "train" else ""),
        )
        for n in range(count):
            level = list(flags)[n % 3]
            write_recording(folder / f"{n:05d}-video.mp4", [level + n])
            (folder / f"{n:05d}-video1.mp4").write_text("a side view")
            rows.append(
                [n, recording, n % 2, 90000 + 2133.33 * n, 92133.33 + 2133.33 * n, *flags[level]]
            )
        table(root / f"{split}_samples.csv", *rows)
