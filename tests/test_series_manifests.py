"""Time series and audio in manifests, in ``check``, in imports and as side modalities."""

import json
import wave

import cv2
import numpy as np
import pytest
from downloads import write_recording
from support import write_numbered_video

import cm2ray
from cm2ray.data.leakage import find_shared_frames
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.data.settings import SideSettings
from cm2ray.data.side_alignment import SideRequest
from cm2ray.data.side_tables import find_table_channels
from cm2ray.errors import UserError
from cm2ray.model.side_features import SideExtractor
from cm2ray.model.side_networks import fetch_extractor
from cm2ray.model.weights import WeightStore
from cm2ray.signals.audio import read_audio, read_audio_duration
from cm2ray.signals.curves import draw_curves
from cm2ray.signals.frame_packing import pack_clips
from cm2ray.signals.kinds import infer_sensor_kind
from cm2ray.signals.recordings import Recording, Source
from cm2ray.signals.settings import ClipFormat
from cm2ray.signals.spans import WITH_VIDEO, Span
from cm2ray.signals.video_signal import VideoSignal


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def format_table(header="time,x (g),y (g)", offset=0):
    rows = (f"{index / 50},{np.sin(index / 5):.3f},{offset}" for index in range(50))
    return "\n".join([header, *rows, ""])


def write_stereo_wav(path):
    samples = (9000 * np.sin(np.arange(44_100) / 9)).astype(np.int16)
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, 44_100, 0, "NONE", ""))
        file.writeframes(samples.repeat(2).tobytes())


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("depth", ["a.NPY", "b.csv"], "series"),
        ("cabin", ["a.wav"], "audio"),
        ("Mic 2", ["a.mp4", "b.flac"], "audio"),
        ("speech_cam", ["a.mp4"], "video"),
        ("thermal", ["frames/1", "a.mkv#2"], "video"),
    ],
)
def test_kind_follows_suffix_and_column_name(name, cells, expected):
    assert infer_sensor_kind(name, cells) == expected


def test_manifest_detects_sensors_but_not_descriptions(tmp_path):
    header = "label,rgb,imu,audio,annotations,frame_labels,asr,phases,fps,pose,pose_sample_rate"
    write_files(
        tmp_path,
        {
            "a.csv": format_table(),
            "a.txt": "Hello there.\nI took 2 steps.\n",
            "phases.csv": "start,end,phase\n0,1.5,reach\n1.5,2,grasp\n",
            "m.csv": f"{header}\n,a.mp4,a.csv,a.mp4,a.csv,a.csv,a.txt,phases.csv,30,a.npy,15\n",
        },
    )
    manifest = read_manifest(str(tmp_path / "m.csv"))
    assert manifest.kinds == {"rgb": "video", "imu": "series", "audio": "audio", "pose": "series"}
    rates = {name: source.recording.fps for name, source in manifest.clips[0].sources.items()}
    assert rates == {"rgb": 30, "imu": None, "audio": 30, "pose": 15}
    write_files(tmp_path, {"m.csv": "label,imu\nx,a.csv\ny,a.wav\n"})
    with pytest.raises(UserError, match=r"'imu' mixes a table or array \(a.csv\) and an audio"):
        read_manifest(str(tmp_path / "m.csv"))


def test_table_column_does_not_change_automatic_split(tmp_path):
    rows = [f"{index % 2},{index}.mp4,session.csv" for index in range(20)]
    splits = []
    for header in ("label,rgb,imu", "label,rgb,notes"):
        write_files(tmp_path, {"m.csv": "\n".join([header, *rows])})
        splits.append([clip.split for clip in read_manifest(str(tmp_path / "m.csv")).clips])
    assert splits[0] == splits[1]
    assert set(splits[0]) == {"train", "val", "test"}


@pytest.mark.parametrize(("first_sample", "problem_count"), [(24, 1), (25, 0)])
def test_overlap_of_seconds_and_samples_is_leakage(tmp_path, first_sample, problem_count):
    manifest = "label,split,imu,start,end,start_frame,end_frame\nx,train,a.csv,0,0.5,,\n"
    manifest += f"x,test,copy.csv,,,{first_sample},50\n"
    write_files(tmp_path, {"a.csv": format_table(), "copy.csv": format_table(), "m.csv": manifest})
    assert len(list(find_shared_frames(read_manifest(str(tmp_path / "m.csv"))))) == problem_count


def test_audio_spans_in_frames_follow_video(tmp_path):
    video = Recording(write_recording(tmp_path / "a.mp4", [0, 0, 0], [300, 900, 500]))
    [(_, clips)] = pack_clips(video, {Span()}, ClipFormat(4, 32))
    assert read_audio_duration(video) == pytest.approx(clips[0].seconds, abs=0.1)
    [(_, clips)] = pack_clips(video, {Span(3, 7)}, ClipFormat(4, 32))
    in_seconds = Span(clips[0].start, clips[0].start + clips[0].seconds, "seconds")
    results = dict(read_audio(video, {Span(3, 7), in_seconds}))
    np.testing.assert_array_equal(results[Span(3, 7)], results[in_seconds])
    write_stereo_wav(tmp_path / "a.wav")
    results = dict(read_audio(Recording(str(tmp_path / "a.wav")), {Span(), Span(3, 7)}))
    assert len(results[Span()]) == 16_000
    assert "an audio file has no frames" in str(results[Span(3, 7)])


def test_check_describes_tables_and_audio_and_reports_other_channels(cli, tmp_path):
    write_stereo_wav(tmp_path / "a.wav")
    write_files(
        tmp_path,
        {
            "0.csv": format_table(),
            "1.csv": format_table("Time,Y [g],X [g]", 1),
            "2.csv": format_table("time,x (m/s2),y (g)", 2),
            "3.csv": format_table("time,x,z", 3),
            "raw.txt": "1 2 3\n4 5 6\n",
            "m.csv": "label,split,imu,mic,raw\na,train,0.csv,a.wav,raw.txt\nb,train,1.csv,,\n"
            "a,train,2.csv,,\nb,train,3.csv,,\n",
        },
    )
    status, output, _ = cli("check", tmp_path / "m.csv", "--json", "--sheet", tmp_path / "s.png")
    report = json.loads(output)
    entries = [(clip["frames"], clip["channels"], clip["seconds"]) for clip in report["clips"]]
    assert entries[:3] == [(50, 2, 1), (44_100, 2, 1), (2, 3, None)]
    errors = [
        (problem["row"], problem["message"].split(": ")[-1])
        for problem in report["problems"]
        if problem["stops_training"]
    ]
    assert errors == [
        (4, "the unit of its channel x is m/s^2, but g is expected"),
        (5, "it lacks the channel(s) y; it has x, z"),
    ]
    assert status == 2
    first_row = cv2.imread(str(tmp_path / "s.png"))[22:118]
    assert all(np.ptp(strip, axis=-1).any() for strip in np.hsplit(first_row, 3))


def test_curve_rises_and_has_gap_at_missing_values():
    values = np.arange(101.0)[:, None]
    values[40:61] = np.nan
    image = draw_curves(values, 101, 50)
    is_drawn = np.ptp(image, axis=-1) > 50
    assert not is_drawn[:, 42:59].any()
    assert is_drawn[-6:, 0].any() and is_drawn[:6, -1].any()


def test_directory_import_pairs_tables_and_audio_but_not_accompanying_files(cli, tmp_path):
    names = ["top/wave/a.mp4", "top/wave/a.txt", "imu/wave/a_imu.csv", "mic/wave/a.wav"]
    names += ["imu/README.txt", "labels/wave/a.csv", "lists/old.csv"]
    write_files(tmp_path, dict.fromkeys(names, format_table()))
    _, output, _ = cli("import", "folders", tmp_path, "--out", tmp_path / "m.csv")
    assert "4 files are not clips" in output
    assert (tmp_path / "m.csv").read_text().splitlines() == [
        "clip_id,label,top,imu,mic",
        "wave/a,wave,top/wave/a.mp4,imu/wave/a_imu.csv,mic/wave/a.wav",
    ]


def test_side_table_is_cut_by_timestamps_and_matched_by_name(tmp_path):
    write_numbered_video(tmp_path / "a.mp4", 20)
    rows = [f"{index / 4},{-index},{'' if index == 2 else index}" for index in range(24)]
    write_files(
        tmp_path,
        {
            "train.csv": "time,x,y\n0,1,2\n0.1,1,2\n",
            "swapped.csv": "\n".join(["time,Y,X", *rows]),
            "untimed.csv": "x,y\n1,2\n3,4\n",
            "other.csv": "x,z\n1,2\n3,4\n",
        },
    )
    channels = find_table_channels([Recording(str(tmp_path / "train.csv"))])
    store = WeightStore(str(tmp_path / "weights"))
    spec, _ = fetch_extractor("array", "", SideSettings(steps=2), store, channels)
    clip_format = ClipFormat(4, 32)
    video = Source(Recording(str(tmp_path / "a.mp4")))
    [(_, clips)] = pack_clips(video.recording, {Span()}, clip_format)
    extractor = SideExtractor(spec, VideoSignal(clip_format), store.directory, "cpu")

    def extract_features(name):
        request = SideRequest(Source(Recording(str(tmp_path / name)), WITH_VIDEO), video)
        [(_, features)] = extractor.extract_features([request], lambda _: clips[0])
        return features

    assert extract_features("swapped.csv").tolist() == [[1.5, -1.5], [5.5, -5.5]]
    assert extract_features("untimed.csv").tolist() == [[1, 2], [3, 4]]
    assert "lacks the channel(s) y" in str(extract_features("other.csv"))


def test_adapted_model_matches_side_channels_by_name(tmp_path):
    rows = ["label,split,rgb,imu"]
    for index, split in enumerate(["train"] * 16 + ["val"] * 4 + ["test"] * 4):
        write_recording(tmp_path / f"{index}.mp4", [50 + index])
        write_files(tmp_path, {f"{index}.csv": format_table(offset=4 * (index % 2) - 2)})
        rows.append(f"{'ab'[index % 2]},{split},{index}.mp4,{index}.csv")
    swapped_rows = (",".join(line.split(",")[::-1]) for line in format_table(offset=2).splitlines())
    write_files(tmp_path, {"m.csv": "\n".join(rows), "swapped.csv": "\n".join(swapped_rows)})
    cm2ray.adapt(
        manifest=tmp_path / "m.csv",
        output=tmp_path / "out",
        modalities=["rgb", "imu"],
        backbone={"weights": "random", "width": 16},
        clip={"frames": 4, "size": 32},
        train={"batch_size": 8, "lr": 4e-3},
        epochs=3,
    )
    recognizer = cm2ray.Recognizer.load(tmp_path / "out/model")
    original, swapped, other = (
        recognizer.predict(rgb=tmp_path / "23.mp4", imu=tmp_path / name)
        for name in ("23.csv", "swapped.csv", "22.csv")
    )
    assert original == swapped != other
    write_files(tmp_path, {"mg.csv": format_table("time,x (mg),y (mg)")})
    with pytest.raises(UserError, match="x is mg, but g is expected"):
        recognizer.predict(rgb=tmp_path / "23.mp4", imu=tmp_path / "mg.csv")
