import csv
import json
import re
import wave

import pytest
from support import write_numbered_video

from cm2ray.data.manifest_reading import read_manifest

EVENTS = "start,end,label\n1,5,walking\n4,6,sitting\n"
SERIES = "time,x\n" + "".join(f"{index / 2},{index % 7}\n" for index in range(1400))


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def test_annotations_cell_is_resolved_and_excludes_label_and_range(tmp_path):
    rows = ",,,a.mp4,sub\\p.boris#day #1/2\nx,,,a.mp4,a.eaf\n,1,2,a.mp4,a.eaf\n"
    write_files(tmp_path, {"m.csv": f"label,start,end,rgb,annotations\n{rows}"})
    manifest = read_manifest(str(tmp_path / "m.csv"))
    [clip] = manifest.clips
    assert (clip.annotations_uri, clip.extra) == (f"{tmp_path}/sub/p.boris#day #1/2", {})
    assert [str(problem).partition(" are both")[0] for problem in manifest.problems] == [
        "row 3: annotations and label",
        "row 4: annotations and end",
    ]


def test_check_accepts_uncut_recordings_beyond_clip_limit(cli, tmp_path):
    write_numbered_video(tmp_path / "a.mp4", 700, fps=1)
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 1, 1000, 0, "NONE", ""))
        file.writeframes(bytes(range(100)) * 7000)
    manifest = "split,annotations,rgb,imu,audio\ntrain,a.txt,a.mp4,a.csv,a.wav\ntrain,,,a.csv,\n"
    write_files(tmp_path, {"a.csv": SERIES, "a.txt": EVENTS, "m.csv": manifest})
    status, output, _ = cli("check", tmp_path / "m.csv", "--json", "--sheet", tmp_path / "s.png")
    report = json.loads(output)
    assert status == 0
    assert [clip["frames"] for clip in report["clips"]] == [700, 1400, 700_000, 1400]
    assert report["annotations"] == [
        {"row": 2, "start": 1, "end": 5, "label": "walking"},
        {"row": 2, "start": 4, "end": 6, "label": "sitting"},
    ]
    [problem] = report["problems"]
    assert "1 annotation(s) overlap" in problem["message"]


def test_check_reports_annotation_problems_with_their_rows(cli, tmp_path):
    files = {
        "a.csv": SERIES,
        "1.txt": "tier,start,end,label\nx,1,2,walking\nx,3,4,walking\ny,1,2,other\n",
        "2.txt": "start,end,label\n1,2,Walking\n3,4,wakling\n",
        "3.txt": "start,end,label\n1000,2000,walking\n",
        "m.csv": "split,imu,annotations\n"
        + "".join(f"train,a.csv,{n}.txt\n" for n in (1, 2, 3, 4)),
    }
    write_files(tmp_path, files)
    status, output, _ = cli("check", tmp_path / "m.csv", "--tier", "x")
    assert status == 2
    for pattern in (
        r" walking +3",
        "error: row 3: the label 'Walking' differs from 'walking'",
        "warning: row 3: the label 'wakling'",
        "error: row 4: annotations: .*3.txt: 1 of its 1 annotations lie past",
        "error: row 5: annotations: .*4.txt: there is no such file",
        r"3 error\(s\), 1 warning",
    ):
        assert re.search(pattern, output)
    assert "--tier" in cli("check", tmp_path / "m.csv")[1]


@pytest.mark.parametrize(
    "expected",
    [
        {"clip_id": "a", "annotations": "a.csv", "video": "a.mp4", "audio": "a.wav"},
        {"clip_id": "a_1", "annotations": "a_1.txt", "rgb": "a_1_rgb.mp4", "imu": "a_1_imu.csv"},
        {"clip_id": "a", "annotations": "a.labels.csv", "series": "a.csv"},
        {"clip_id": "a", "annotations": "annotations/a.csv", "acc": "acc/a.csv", "g": "g/a_g.csv"},
        {"clip_id": "a", "annotations": "a/labels.csv", "rgb": "a/rgb.mp4", "imu": "a/imu.csv"},
        {"clip_id": "val/a", "split": "val", "annotations": "labels/a.csv", "ir": "ir/val/a.mp4"},
    ],
)
def test_import_pairs_files_by_name(cli, tmp_path, expected):
    contents = {path: SERIES for path in expected.values() if "." in path}
    contents |= {expected["annotations"]: EVENTS, "unpaired.mp4": "0", "orphan.csv": EVENTS}
    write_files(tmp_path, contents)
    status, output, errors = cli("import", "annotations", tmp_path, "--out", tmp_path / "m.csv")
    assert status == 0, errors
    [row] = csv.DictReader((tmp_path / "m.csv").read_text().splitlines())
    assert list(row.items()) == list(expected.items())
    assert "no annotation file:\nunpaired.mp4" in output
    assert "no recording:\norphan.csv" in output


def test_import_pairs_one_file_with_the_recordings_that_it_names(cli, tmp_path):
    table = "video,start,end,label\na.mp4,1,2,x\nb.mp4,1,2,y\n"
    write_files(tmp_path, {"all.csv": table, "a.mp4": "0", "b.mp4": "0"})
    cli("import", "annotations", tmp_path, "--out", tmp_path / "m.csv")
    rows = (tmp_path / "m.csv").read_text().splitlines()
    assert rows == ["clip_id,annotations,video", "a,all.csv,a.mp4", "b,all.csv,b.mp4"]


def test_import_rejects_directory_without_pairs(cli, tmp_path):
    write_files(tmp_path, {"a.csv": EVENTS, "b.mp4": "0"})
    status, _, errors = cli("import", "annotations", tmp_path, "--out", tmp_path / "m.csv")
    assert status == 2
    assert "1 recording(s) and 1 annotation file(s)" in errors
