"""``cm2ray score``, and several views of a clip."""

import json
import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import (
    CM2NET_MODEL,
    CM3T_MODEL,
    read_frame_number,
    run_cli,
    write_action_recording,
    write_numbered_video,
)

from cm2ray import Recognizer, UserError, storage
from cm2ray.data import demo
from cm2ray.data.listing import list_clips
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.inference.clip_scoring import ClipScorer
from cm2ray.inference.progress import ScoringProgress
from cm2ray.pipeline import lock
from cm2ray.pipeline.batch_scoring import ScoreOptions, score_source
from cm2ray.runtime.in_process import InProcessRuntime
from cm2ray.signals.frame_packing import pack_clips
from cm2ray.signals.recordings import Recording
from cm2ray.signals.settings import ClipFormat, Views
from cm2ray.signals.spans import Span

CAMERAS = {"rgb": "video", "depth": "video"}


@pytest.mark.parametrize(
    ("stride", "view_count", "expected"),
    [
        (None, 1, [[15, 45]]),
        (None, 3, [[15, 45], [5, 35], [25, 55]]),
        (4, 3, [[28, 32], [2, 6], [54, 58]]),
    ],
)
def test_temporal_views_are_spread_over_clip(tmp_path, stride, view_count, expected):
    recording = Recording(write_numbered_video(tmp_path / "a.mp4", 60))
    clip_format = ClipFormat(2, 32, stride=stride)
    [(_, views)] = pack_clips(recording, {Span()}, clip_format, Views(view_count))
    assert [list(map(read_frame_number, view.decode_frames())) for view in views] == expected


def test_three_spatial_views_crop_center_and_both_ends(tmp_path):
    thirds = np.repeat(np.uint8([40, 120, 200]), 32)[None, None].repeat(32, 1)
    demo.write_video(f"{tmp_path}/a.mkv", thirds, 10, "ffv1", "gray")
    recording, clip = Recording(f"{tmp_path}/a.mkv"), ClipFormat(1, 28, "centre")
    [(_, views)] = pack_clips(recording, {Span()}, clip, Views(1, 3))
    assert [np.mean(view.decode_frames()) for view in views] == pytest.approx([120, 40, 200], abs=1)


@pytest.mark.parametrize("model", [CM2NET_MODEL, CM3T_MODEL])
def test_clip_score_is_mean_over_views(model, demo_manifest):
    recognizer = Recognizer.load(model)
    views = Views(2, 3)
    clips = read_manifest(str(demo_manifest)).clips[:3]
    scorer = ClipScorer(recognizer.model, clips, ScoringProgress(clips, ["rgb"]), views)
    mean_scores = scorer.compute_scores()["rgb"]
    signal = recognizer.model.signals["rgb"]
    for clip, mean in zip(clips, mean_scores, strict=True):
        [(_, stored_views)] = signal.read_clips(clip.sources["rgb"].recording, {Span()}, views)
        predictions = [recognizer.predict(rgb=view) for view in stored_views]
        view_scores = [
            [prediction.scores[label] for label in recognizer.classes] for prediction in predictions
        ]
        assert len(np.unique(view_scores, axis=0)) == 6
        assert mean == pytest.approx(np.mean(view_scores, 0), abs=1e-5)


def test_evaluate_accepts_only_valid_views(cli, demo_manifest):
    arguments = "evaluate", CM2NET_MODEL, demo_manifest, "--json", "--views"
    assert json.loads(cli(*arguments, "3x3")[1])["rgb+depth"]["top1"] > 90
    assert "such as 4x3" in cli(*arguments, "2x2")[2]


def test_directory_listing_pairs_videos_by_name_or_raises(tmp_path):
    for name in ("RGB/day/a.mp4", "depth/day/a.MKV", "depth/b.mkv", "depth/._b.mkv", "notes.txt"):
        storage.write_bytes(f"{tmp_path}/{name}", b"")
    clips = list_clips(str(tmp_path), CAMERAS, None).clips
    assert [(clip.clip_id, set(clip.sources)) for clip in clips] == [
        ("b", {"depth"}),
        ("day/a", {"rgb", "depth"}),
    ]
    assert len(list_clips(str(tmp_path), CAMERAS, "rgb").clips) == 3
    assert list_clips(f"{tmp_path}/depth", CAMERAS, None).modalities == ["depth"]
    for sensors in (["rgb", "ir"], ["rgb"]):
        with pytest.raises(UserError, match="which sensor is this from"):
            list_clips(str(tmp_path), dict.fromkeys(sensors, "video"), None)
    storage.write_bytes(f"{tmp_path}/depth/c/1.png", b"")
    assert "depth/c/1.png" in list_clips(str(tmp_path), CAMERAS, None).notes[0]


def test_score_rejects_video_as_source_and_output_with_other_files(cli, demo_manifest):
    video = demo_manifest.parent / "rgb/val_moving_up_0.mp4"
    assert "is a video" in cli("score", CM2NET_MODEL, video, "--out", "unused")[2]
    status, _, errors = cli("score", CM2NET_MODEL, demo_manifest, "--out", demo_manifest.parent)
    assert status == 2 and "Name a new or empty directory" in errors


@pytest.fixture
def run_score(demo_manifest, tmp_path):
    """Scores 20 clips, as two parts, into ``tmp_path / "out"``."""
    clips = sorted(demo_manifest.parent.glob("rgb/train_*_[0-3].mp4"))[:20]
    for index, clip in enumerate(clips):
        shutil.copy(clip, tmp_path / f"{index}.mp4")
    (tmp_path / "clips.csv").write_text("rgb\n" + "".join(f"{n}.mp4\n" for n in range(20)))

    def score_clips(**options):
        source, output = f"{tmp_path}/clips.csv", f"{tmp_path}/out"
        score_source(str(CM2NET_MODEL), source, output, ScoreOptions(**options))
        return pq.read_table(output)

    return score_clips


def test_rerun_archives_superseded_parts(run_score, tmp_path, capsys):
    first_result = run_score()
    second_result = run_score(views=Views(2))
    [archive] = (tmp_path / "out/_previous").iterdir()
    assert f"Moved 2 superseded or corrupt part(s) to {archive}" in capsys.readouterr().out
    assert pq.read_table(archive) == first_result != second_result
    assert len(second_result) == 20


def test_interrupted_rerun_does_not_mix_requests(run_score, tmp_path, monkeypatch):
    first_result = run_score()
    map_batches = InProcessRuntime.map_batches

    def fail_after_first_part(runtime, function, parts, options):
        yield from map_batches(runtime, function, parts[:1], options)
        raise UserError("interrupted")

    monkeypatch.setattr(InProcessRuntime, "map_batches", fail_after_first_part)
    with pytest.raises(UserError, match="interrupted"):
        run_score(views=Views(2))
    assert pq.read_table(tmp_path / "out")["row"].to_pylist() == list(range(2, 18))
    assert not (tmp_path / "out/_SUCCESS").exists()
    assert pq.read_table(next((tmp_path / "out/_previous").iterdir())) == first_result


def test_second_run_into_locked_directory_is_rejected(run_score, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.1)
    first_result = run_score()
    with lock.Lock({"--out": f"{tmp_path}/out"}), pytest.raises(UserError, match="another run"):
        run_score(views=Views(2))
    assert pq.read_table(tmp_path / "out") == first_result


@pytest.mark.parametrize("corruption", ["empty", "truncated", "changed byte"])
def test_corrupt_part_is_scored_again(run_score, tmp_path, capsys, corruption):
    expected = run_score()
    part = min((tmp_path / "out").glob("part-*"))
    content = part.read_bytes()
    corrupt_contents = {
        "empty": b"",
        "truncated": content[:-100],
        "changed byte": content.replace(b"coming", b"doming", 1),
    }
    part.write_bytes(corrupt_contents[corruption])
    assert run_score() == expected
    assert capsys.readouterr().out.endswith("2 Parquet file(s), 1 new.\n")


def test_files_of_equal_size_and_mtime_that_swap_names_are_scored_again(run_score, tmp_path):
    first, second = tmp_path / "0.mp4", tmp_path / "8.mp4"
    for path in (first, second):
        path.write_bytes(path.read_bytes().ljust(20_000, b"\0"))
        os.utime(path, (1e9, 1e9))
    before = run_score()["predicted"].to_pylist()
    first.rename(tmp_path / "swap")
    second.rename(first)
    (tmp_path / "swap").rename(second)
    after = run_score()["predicted"].to_pylist()
    assert (after[0], after[8]) == (before[8], before[0]) != (before[0], before[8])


@pytest.mark.cluster
def test_each_row_has_prediction_or_error_on_ray(cli, demo_manifest, tmp_path):
    data = shutil.copytree(demo_manifest.parent, tmp_path / "data")
    output = tmp_path / "out"
    (data / "rgb/val_moving_up_0.mp4").write_text("corrupt")
    arguments = "score", CM2NET_MODEL, data / "manifest.csv", "--out", output, "--workers=1"
    status, _, errors = cli(*arguments)
    assert status == 2 and "val_moving_up_0.mp4" in errors
    assert not (output / "_SUCCESS").exists()
    rows = pq.read_table(output).to_pylist()
    assert [row["row"] for row in rows] == list(range(2, 170))
    [corrupt_row] = [row for row in rows if row["error"]]
    assert (corrupt_row["sensors"], corrupt_row["split"]) == ("depth", "val")
    recognizer = Recognizer.load(CM2NET_MODEL)
    for row in [*rows[::20], corrupt_row]:
        sensors = row["sensors"].split("+")
        files = {sensor: next(data.glob(f"{sensor}/{row['clip_id']}.*")) for sensor in sensors}
        expected = recognizer.predict(**files)
        assert row["depth_file"] == str(files["depth"])
        assert row["predicted"] == expected.label
        assert dict(row["probabilities"]) == pytest.approx(expected.probabilities, abs=1e-4)

    # A part's name does not depend on the runtime, so the reruns need no cluster.
    assert "0 new. 1 clip(s) have an error" in run_cli(*arguments, "--exclude-unreadable").stdout
    shutil.copy(demo_manifest.parent / "rgb/val_moving_up_0.mp4", data / "rgb")
    assert run_cli(*arguments).stdout.endswith("11 Parquet file(s), 1 new.\n")
    assert pq.read_table(output)["error"].null_count == 168
    assert (output / "_SUCCESS").exists()


def test_score_writes_timelines_of_only_new_recordings_in_bucket(cli, bucket, tmp_path):
    file = write_action_recording(tmp_path, ["moving_up", "moving_left"], 1.5)["rgb"]
    for name in ("monday.mkv", "later/tuesday.mkv"):
        storage.copy(str(file), f"{bucket}/in/{name}")
    options = "--timeline", "--sensor=rgb", f"--out={bucket}/out", "--workers=1"
    assert cli("score", CM2NET_MODEL, f"{bucket}/in/later", *options)[0] == 0
    assert cli("score", CM2NET_MODEL, f"{bucket}/in", *options)[1].endswith("2 new.\n")
    storage.copy(str(file), f"{bucket}/in/first.mkv")
    assert cli("score", CM2NET_MODEL, f"{bucket}/in", *options)[1].endswith("1 new.\n")
    for name, _ in storage.list_files(f"{bucket}/out"):
        storage.copy(f"{bucket}/out/{name}", f"{tmp_path}/out/{name}")
    table = pq.read_table(tmp_path / "out", columns=["clip_id", "start", "end", "predicted"])
    expected = Recognizer.load(CM2NET_MODEL).timeline(rgb=file)
    names = "first.mkv", "later/tuesday.mkv", "monday.mkv"
    assert sorted(tuple(row.values()) for row in table.to_pylist()) == [
        (name, *segment[:3]) for name in names for segment in expected
    ]
