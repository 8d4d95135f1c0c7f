"""Every command and Python entry point, on generated data and on ten times as much.

Each result is the larger input's time over the smaller one's, from the start of a new process.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from baseline import run_command, run_python

from cm2ray.data import demo
from cm2ray.data.manifest_reading import read_manifest

CLIPS_PER_CLASS = {"train": 4, "val": 2, "test": 2}
JOIN_SCRIPT = Path(__file__).with_name("join_clips.py")
TRAINING = ("epochs=2", "search.trials=2", "ablate.seeds=1", "ablate.labels=[0]")
PYTHON_CALLS = {
    "predict_batch": "recognizer.predict_batch(**{sensor: clips})",
    "timeline": "recognizer.timeline(**{sensor: recording})",
    "events": "recognizer.events(**{sensor: recording})",
}
PYTHON_PROGRAM = """
import json, sys
from cm2ray import Recognizer
model, sensor, recording, clips = sys.argv[1], sys.argv[2], sys.argv[3], json.loads(sys.argv[4])
recognizer = Recognizer.load(model)
"""

Command = tuple[object, ...]


class Inputs:
    """Labelled clips of two cameras and a wristband, and the same joined into recordings."""

    def __init__(self, directory: Path, factor: int) -> None:
        self.directory = directory
        total_count = factor * sum(CLIPS_PER_CLASS.values())
        # Only the demo's val and test have a labelled wristband.
        source = demo.generate_dataset(str(directory), {"test": total_count}, pairs_per_class=1)
        self.clips = [clip for clip in read_manifest(source).clips if clip.label]
        splits = [
            name for name, count in CLIPS_PER_CLASS.items() for _ in range(6 * count * factor)
        ]
        self.manifest = self._write_manifest("clips.csv", splits, has_labels=True)
        self.unlabelled = self._write_manifest("unlabelled.csv", ["train"] * len(splits), False)
        run_python(JOIN_SCRIPT, self.manifest, directory / "joined")
        self.recordings = directory / "joined/recordings.csv"
        for clip in self.clips:
            link = directory / f"tree/rgb/{clip.label}/{clip.clip_id}.mp4"
            link.parent.mkdir(parents=True, exist_ok=True)
            os.link(clip.sources["rgb"].recording.uri, link)

    def get_recording(self, sensor: str) -> Path:
        return next(self.directory.glob(f"joined/{sensor}/train.*"))

    def list_files(self, sensor: str) -> list[str]:
        return [clip.sources[sensor].recording.uri for clip in self.clips]

    def _write_manifest(self, name: str, splits: list[str], has_labels: bool) -> Path:
        sensors = ["rgb", "depth", "wristband"]
        lines = [f"label,split,{','.join(sensors)}"]
        for clip, split in zip(self.clips, splits, strict=True):
            files = (clip.sources[sensor].recording.uri for sensor in sensors)
            lines.append(",".join([clip.label if has_labels else "", split, *files]))
        path = self.directory / name
        path.write_text("\n".join(lines))
        return path


def list_sensor_commands(inputs: Inputs, sensor: str) -> Iterator[tuple[str, Command]]:
    root = inputs.directory / f"{sensor}-results"
    model, manifest = root / "run/model", inputs.manifest
    data = f"manifest={manifest}", f"modalities={sensor}"
    recording = f"{sensor}={inputs.get_recording(sensor)}"
    yield "continual", ("continual", "demo", *data, *TRAINING, f"output={root}/run")
    yield "resume", ("resume", root / "run")
    yield "update", ("update", f"base={model}", *data, f"output={root}/update")
    yield "evaluate", ("evaluate", model, manifest)
    yield "compare", ("compare", model, model, manifest)
    yield "suggest", ("suggest", model, inputs.unlabelled, "--out", root / "next.csv")
    yield "score", ("score", model, manifest, "--out", root / "scores")
    yield "timeline", ("predict", model, recording, "--timeline")
    yield "events", ("predict", model, recording, "--events")
    if sensor == "rgb":
        yield "watch", ("watch", model, recording)


def list_commands(inputs: Inputs) -> Iterator[tuple[str, Command]]:
    root = inputs.directory
    for sensor, kind in (("rgb", "camera"), ("wristband", "table")):
        for name, command in list_sensor_commands(inputs, sensor):
            yield f"{name}_{kind}", command
    data = f"manifest={inputs.manifest}", "modalities=rgb,wristband", *TRAINING
    yield "search", ("search", "demo", *data, f"output={root}/search")
    yield "ablate", ("ablate", "demo", *data, f"output={root}/ablate")
    small_clips = "clip.size=32", "clip.frames=4"
    yield (
        "adapt",
        ("adapt", data[0], "modalities=rgb", "epochs=1", *small_clips, f"output={root}/a"),
    )
    yield "check", ("check", inputs.manifest)
    yield "check_recordings", ("check", inputs.recordings)
    yield "sync", ("sync", inputs.recordings, "--out", root / "joined/synchronized.csv")
    yield "import_folders", ("import", "folders", root / "tree", "--out", root / "tree.csv")
    yield "import_annotations", ("import", "annotations", root / "joined", "--out", root / "j.csv")
    yield "runs", ("runs", root / "rgb-results")
    yield "cache", ("cache", root / "rgb-results/run")
    yield "info", ("info", root / "rgb-results/run/model")


def measure_seconds(inputs: Inputs) -> dict[str, float]:
    seconds = {}
    for name, command in list_commands(inputs):
        seconds[name] = run_command(*command).seconds
        print(f"{inputs.directory.name}x {name}: {seconds[name]:.1f} s", file=sys.stderr)
    for sensor, kind in (("rgb", "camera"), ("wristband", "table")):
        model = inputs.directory / f"{sensor}-results/run/model"
        arguments = sensor, inputs.get_recording(sensor), json.dumps(inputs.list_files(sensor))
        for name, call in PYTHON_CALLS.items():
            result = run_python("-c", PYTHON_PROGRAM + call, model, *arguments)
            seconds[f"python_{name}_{kind}"] = result.seconds
    return seconds


def benchmark_tenfold() -> dict[str, float]:
    """48 and 480 clips, and recordings of half of them."""
    with tempfile.TemporaryDirectory() as directory:
        small, large = (measure_seconds(Inputs(Path(directory, str(n)), n)) for n in (1, 10))
    return {f"tenfold_{name}": large[name] / small[name] for name in small}
