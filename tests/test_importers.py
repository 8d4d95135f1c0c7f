import shutil

import driveact_tree
import pytest

from cm2ray import storage
from cm2ray.data.manifest_reading import read_manifest, read_manifests

ANNOTATIONS = "iccv_activities_3s/activities_3s"


def test_driveact_import_pairs_views_by_chunk_key(cli, tmp_path):
    expected_chunks = driveact_tree.write_tree(tmp_path)
    # The order of the rows must not matter.
    for file in (tmp_path / ANNOTATIONS / "kinect_ir").glob("midlevel*"):
        header, *rows = file.read_text().splitlines(keepends=True)
        file.write_text("".join([header, *rows[::-1]]))
    assert cli("import", "driveact", tmp_path, "--out", tmp_path / "m.csv")[0] == 0

    parts = read_manifests(str(tmp_path / "m.csv"))
    for part, held_out in zip(parts, driveact_tree.HELD_OUT, strict=True):
        assert part.modalities == ["rgb", "ir", "depth"]
        actual = {
            clip.clip_id: {"label": clip.label} | {k: s.span[:2] for k, s in clip.sources.items()}
            for clip in part.clips
        }
        assert actual == expected_chunks
        subjects = {(clip.split, clip.subject) for clip in part.clips if clip.split != "train"}
        assert subjects == {(split, f"vp{person}") for split, person in held_out.items()}
    assert "/kinect_depth_mp4/vp1/" in parts[0].clips[0].sources["depth"].recording.uri
    status, output, _ = cli("check", tmp_path / "m.csv")
    assert (status, output.splitlines()[-1]) == (0, "0 error(s), 0 warning(s)")


def test_driveact_import_reports_missing_annotations_and_videos(cli, tmp_path):
    driveact_tree.write_tree(tmp_path, videos=False)
    shutil.rmtree(tmp_path / ANNOTATIONS / "kinect_depth")
    (tmp_path / ANNOTATIONS / "kinect_color/midlevel.chunks_90.split_0.val.csv").unlink()
    test_annotations = tmp_path / ANNOTATIONS / "kinect_ir/midlevel.chunks_90.split_0.test.csv"
    test_annotations.write_text(test_annotations.read_text().replace(",1,0,30,", ",1,30,30,"))

    status, output, _ = cli(
        "import", "driveact", tmp_path, "--out", tmp_path / "m.csv", "--split", 0
    )
    assert status == 0
    for note in (
        "No annotations for kinect_depth",
        "kinect_color lacks the annotation files split_0.val",
        "8 rows have no partner in kinect_color",
        "1 rows of kinect_ir have no frames:\nvp2/run1b_2018-05-29-14-02-42/1/0",
        "5 of 5 videos of kinect_ir are missing",
        "Wrote 56 clips (48 with rgb, 55 with ir)",
    ):
        assert note in output
    assert sum(clip.split == "val" for clip in read_manifest(str(tmp_path / "m.csv")).clips) == 8


def test_driveact_import_selects_views_and_rejects_invalid_input(cli, tmp_path):
    driveact_tree.write_tree(tmp_path, videos=False)
    (tmp_path / ANNOTATIONS / "kinect_ir").rename(tmp_path / ANNOTATIONS / "ceiling")
    command = "import", "driveact", tmp_path, "--out", tmp_path / "m.parquet"
    assert cli(*command, "--view", "rgb", "--view", "top=ceiling", "--split", 1)[0] == 0
    assert read_manifest(str(tmp_path / "m.parquet")).modalities == ["rgb", "top"]

    before = (tmp_path / "m.parquet").read_bytes()
    assert "exists and differs" in cli(*command)[2]
    assert (tmp_path / "m.parquet").read_bytes() == before
    assert "Did you mean 'ceiling'" in cli(*command, "--view", "celing")[2]
    assert "There are some for: ceiling" in cli(*command, "--view", "inner_mirror")[2]
    file = tmp_path / ANNOTATIONS / "kinect_depth/midlevel.chunks_90.split_0.val.csv"
    file.write_text(file.read_text().replace("sitting_still", "eating"))
    assert "has the label eating, but sitting_still elsewhere" in cli(*command, "--force")[2]


def create_files(root, *names):
    for name in names:
        storage.write_bytes(f"{root}/{name}", b"x")


def test_directory_import_pairs_clips_across_sensor_trees(cli, directory):
    create_files(
        directory, "RGB/Train/007/a_rgb.MP4", "RGB/Train/007/b_rgb.mp4", "RGB/val/=1+1/c.avi"
    )
    create_files(directory, "depth/Train/007/a_depth/1.png", "depth/Train/007/a_depth/2.png")
    create_files(
        directory, "depth/val/=1+1/c.mkv", "RGB/Train/007/cover.jpg", "RGB/Train/007/._a_rgb.MP4"
    )
    status, output, _ = cli("import", "folders", directory, "--out", f"{directory}/lists/m.csv")
    assert status == 0
    assert "1 clips have no partner in depth:\ntrain/007/b" in output
    assert "1 files are not clips" in output
    manifest = read_manifest(f"{directory}/lists/m.csv")
    assert manifest.modalities == ["rgb", "depth"]
    assert [
        (
            clip.label,
            clip.split,
            [s.recording.uri.removeprefix(directory) for s in clip.sources.values()],
        )
        for clip in manifest.clips
    ] == [
        ("007", "train", ["/RGB/Train/007/a_rgb.MP4", "/depth/Train/007/a_depth"]),
        ("007", "train", ["/RGB/Train/007/b_rgb.mp4"]),
        ("=1+1", "val", ["/RGB/val/=1+1/c.avi", "/depth/val/=1+1/c.mkv"]),
    ]


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["wave/a.mp4", "clap/a.mp4"], [], "2 with video"),
        (["train/ir/wave/a.mp4", "test/ir/wave/b.mp4"], [], "2 with ir"),
        (
            ["x/wave/a.mp4", "y/wave/a.mkv"],
            ["--tree", "ir=y", "--tree", "rgb=x"],
            "1 with ir, 1 with rgb",
        ),
        (["ir/wave/a.mp4", "ir/wave/a.avi"], [], "are both the clip wave/a"),
        (["ir/wave/a.mp4", "ir/b.mp4"], [], "ir/b.mp4 does not lie at SENSOR/"),
        (["notes.txt"], [], "holds no videos"),
    ],
)
def test_directory_import_accepts_or_rejects_layout(cli, tmp_path, names, options, expected):
    create_files(tmp_path, *names)
    _, output, errors = cli("import", "folders", tmp_path, "--out", tmp_path / "m.csv", *options)
    assert expected in output + errors
