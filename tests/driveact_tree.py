"""A small generated data set with Drive&Act's layout and quirks."""

from typing import NamedTuple

import numpy as np

from cm2ray.data import demo

LABELS = {
    "opening_backpack": "moving_left",
    "sitting_still": "moving_down",
    "looking_or_moving_around (e.g. searching)": "coming_closer",
}


class View(NamedTuple):
    """``name`` is the annotation directory. ``sensor`` is the demo sensor that is rendered."""

    name: str
    video_directory: str
    sensor: str
    fps: int


class Chunk(NamedTuple):
    annotation_id: int
    chunk_id: int
    label: str
    frames_by_sensor: dict


VIEWS = [
    View("kinect_color", "kinect_color/kinect_color", "rgb", 15),
    View("kinect_ir", "kinect_ir", "ir", 30),
    View("kinect_depth", "kinect_depth_mp4", "depth", 30),
]
HELD_OUT = [{"val": 1, "test": 2}, {"val": 3, "test": 4}, {"val": 5, "test": 3}]
HEADER = "participant_id,file_id,annotation_id,frame_start,frame_end,activity,chunk_id\n"


def render_chunks(person, rng):
    # The first person, who is split 0's val, never opens the backpack.
    labels = [label for label in list(LABELS) * 2 if person > 1 or "backpack" not in label]
    return [
        Chunk(2 * index + 1, chunk_id, label, demo.render_clip(LABELS[label], rng))
        for index, label in enumerate(labels)
        for chunk_id in range(2)
    ]


def concatenate_chunks(chunks, view):
    """The frames of the view's video, and the start and end of each chunk in it."""
    frames = []
    ranges = []
    for index, chunk in enumerate(chunks):
        chunk_frames = chunk.frames_by_sensor[view.sensor]
        if view.sensor == "depth":
            chunk_frames = (chunk_frames // 12).astype(np.uint8)
        # Views drift apart, and some chunks have two frames.
        if view.fps == 30 and chunk.chunk_id == 0:
            frames += [chunk_frames[0]] * index
        length = 2 if index == 3 else view.fps
        start = len(frames)
        frames += list(chunk_frames[np.linspace(0, len(chunk_frames) - 1, length).astype(int)])
        ranges.append((start, len(frames)))
    return frames, ranges


def write_annotations(directory, lines_by_person):
    directory.mkdir(parents=True)
    (directory / "tasklevel.chunks_90.split_0.train.csv").write_text("another level")
    for number, held_out in enumerate(HELD_OUT):
        people = {subset: [person] for subset, person in held_out.items()}
        people["train"] = [person for person in lines_by_person if person not in held_out.values()]
        for subset, members in people.items():
            text = HEADER + "".join(line for person in members for line in lines_by_person[person])
            (directory / f"midlevel.chunks_90.split_{number}.{subset}.csv").write_text(text)


def write_tree(root, videos=True):
    """Write the tree. Returns each chunk's label and, by sensor, its range of frames."""
    rng = np.random.default_rng(0)
    expected_chunks = {}
    lines = {view.name: {} for view in VIEWS}
    for person in range(1, 6):
        recording = f"vp{person}/run1b_2018-05-29-14-02-4{person}"
        chunks = render_chunks(person, rng)
        for view in VIEWS:
            file_id = f"{recording}.{view.name}"
            frames, ranges = concatenate_chunks(chunks, view)
            for chunk, (start, end) in zip(chunks, ranges, strict=True):
                annotation_id, chunk_id, label, _ = chunk
                line = f"{person},{file_id},{annotation_id},{start},{end},{label},{chunk_id}\n"
                lines[view.name].setdefault(person, []).append(line)
                clip_id = f"{recording}/{annotation_id}/{chunk_id}"
                entry = expected_chunks.setdefault(clip_id, {"label": label})
                entry[view.sensor] = (start, end)
            if videos:
                uri = f"{root}/{view.video_directory}/{file_id}.mp4"
                demo.write_video(uri, np.stack(frames), view.fps, "libx264", "yuv420p")
    for name, lines_by_person in lines.items():
        write_annotations(root / "iccv_activities_3s/activities_3s" / name, lines_by_person)
    return expected_chunks
