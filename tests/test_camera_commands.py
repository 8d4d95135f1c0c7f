"""Every command reads cameras' files through the same reader, and passes on its warnings."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from camera_files import draw_depth_frame, list_packet_extents, write_tracks
from support import draw_numbered_frame, run_cli, write_numbered_video

TRUNCATED = "it is truncated (cut short)"


def truncate_video(path, packet_count):
    position, _ = list_packet_extents(path)[packet_count]
    path.write_bytes(path.read_bytes()[:position])


@pytest.fixture
def files(tmp_path):
    color = ("COLOR", "ffv1", "gray", list(map(draw_numbered_frame, range(60))))
    depth = ("DEPTH", "ffv1", "gray16le", list(map(draw_depth_frame, range(60))))
    write_tracks(tmp_path / "camera.mkv", [color, depth])
    write_tracks(tmp_path / "color.mkv", [color])
    write_tracks(tmp_path / "depth.mkv", [depth])
    tifffile.imwrite(tmp_path / "depth.tif", np.array(depth[-1]))
    shutil.copy(tmp_path / "color.mkv", tmp_path / "truncated.mkv")
    truncate_video(tmp_path / "truncated.mkv", 40)
    for index in range(2):
        write_numbered_video(tmp_path / f"parts/{index}.mp4", 30, 30, first_number=30 * index)
    return tmp_path


def test_check_finds_columns_of_tracks_stacks_and_patterns(files):
    (files / "m.csv").write_text(
        "label,split,front,range,stack,parts,session,note\n"
        "a,train,truncated.mkv,camera.mkv#DEPTH,depth.tif,parts,.,*\n"
    )
    result = run_cli("check", files / "m.csv", "--json")
    report = json.loads(result.stdout)
    frame_counts = {clip["modality"]: clip["frames"] for clip in report["clips"]}
    assert frame_counts == {"front": 40, "range": 60, "stack": 60, "parts": 60}
    assert any(TRUNCATED in problem["message"] for problem in report["problems"])
    assert result.returncode == 0


@pytest.mark.parametrize("options", [[], ["--timeline"]])
def test_predict_reads_tracks_and_stacks_like_separate_files(files, model, options):
    def predict(rgb, depth):
        inputs = [f"rgb={files / rgb}", f"depth={files / depth}", "depth_fps=30"]
        result = run_cli("predict", model, *inputs, *options, "--json")
        assert result.returncode == 0, result.stderr
        return result

    expected = predict("color.mkv", "depth.mkv").stdout
    assert predict("camera.mkv", "camera.mkv").stdout == expected
    assert predict("camera.mkv#0", "depth.tif").stdout == expected
    assert f"rgb: {TRUNCATED}" in predict("truncated.mkv", "depth.mkv").stderr


def test_score_and_evaluate_read_tracks_and_report_truncation(files, model):
    (files / "m.csv").write_text(
        "label,split,rgb,depth\n"
        "007,test,color.mkv,depth.mkv\n007,test,camera.mkv,camera.mkv#1\n007,test,truncated.mkv,\n"
    )
    assert run_cli("score", model, files / "m.csv", "--out", files / "scores").returncode == 0
    separate, tracks, truncated = pq.read_table(files / "scores").sort_by("row").to_pylist()
    assert tracks["confidence"] == pytest.approx(separate["confidence"], abs=1e-5)
    assert tracks["depth_file"].endswith("camera.mkv#1")
    assert TRUNCATED in truncated["notes"]
    assert TRUNCATED in " ".join(run_cli("evaluate", model, files / "m.csv").stderr.split())


def test_import_takes_tiff_stacks_as_clips(files):
    for name in ("rgb/wave/1.mkv", "depth/wave/1.tif"):
        (files / "tree" / name).parent.mkdir(parents=True)
    shutil.copy(files / "color.mkv", files / "tree/rgb/wave/1.mkv")
    shutil.copy(files / "depth.tif", files / "tree/depth/wave/1.tif")
    run_cli("import", "folders", files / "tree", "--out", files / "m.csv")
    _, row = (files / "m.csv").read_text().splitlines()
    assert row == "wave/1,wave,tree/rgb/wave/1.mkv,tree/depth/wave/1.tif"


def test_training_reports_a_truncated_recording_also_from_the_cache(files):
    (files / "m.csv").write_text(
        "label,split,rgb\na,train,truncated.mkv\nb,train,parts/*.mp4\nb,test,camera.mkv\n"
    )
    settings = [f"manifest={files}/m.csv", f"output={files}/run", "modalities=[rgb]", "epochs=1"]
    for _ in range(2):
        result = run_cli("continual", "demo", *settings)
        assert result.returncode == 0, result.stderr
        assert f"truncated.mkv: {TRUNCATED}" in " ".join(result.stdout.split())
    assert TRUNCATED in (files / "run/report.html").read_text()
