import json
import re

import cv2
import numpy as np
from support import read_frame_number, write_numbered_video


def test_check_reports_decoded_frame_count_and_size_of_irregular_videos(cli, real_data, tmp_path):
    sources = (real_data / "videos/SOURCES.md").read_text()
    expected = {
        name: (int(frames), int(width), int(height))
        for name, frames, width, height in re.findall(
            r"^\| `(\S+)` \| \d+ \| [^|]+ \| (\d+) \| \d+ \| (\d+)x(\d+) ", sources, re.MULTILINE
        )
    }
    assert len(expected) == len(list((real_data / "videos").iterdir())) - 1
    expected["nasa_13013_rotated.mp4"] = (17, 270, 480)
    rows = [f"{name},x,train,{real_data}/videos/{name}" for name in expected]
    (tmp_path / "m.csv").write_text("\n".join(["clip_id,label,split,camera", *rows]))
    status, output, _ = cli(
        "check", tmp_path / "m.csv", "--json", "--sheet", tmp_path / "sheet.png"
    )
    actual = {
        c["clip_id"]: (c["frames"], c["width"], c["height"]) for c in json.loads(output)["clips"]
    }
    assert (status, actual) == (0, expected)


def test_check_reports_every_problem_with_its_row(cli, tmp_path):
    write_numbered_video(tmp_path / "a.mp4", 30)
    write_numbered_video(tmp_path / "short.mp4", 10)
    write_numbered_video(tmp_path / "16_bit.mkv", 30, codec="ffv1", pixel_format="gray16le")
    (tmp_path / "broken.mp4").write_bytes((tmp_path / "a.mp4").read_bytes()[:900])
    (tmp_path / "m.csv").write_text(
        "label,split,end,rgb,ir\n"
        "[red]x,train,,a.mp4,short.mp4\n"
        "y,train,,broken.mp4,gone.mp4\n"
        "y,train,9,a.mp4,\n"
        "y,later,,a.mp4,\n"
        "y,train,1,a.mp4,16_bit.mkv\n"
    )
    status, output, _ = cli("check", tmp_path / "m.csv", "--json")
    report = json.loads(output)
    assert status == 2
    assert [(p["row"], p["message"].replace(f"{tmp_path}/", "")) for p in report["problems"]] == [
        (2, "the sensors' durations disagree: rgb 3.00 s, ir 1.00 s"),
        (3, "rgb: broken.mp4: it cannot be decoded (Invalid data found when processing input)"),
        (3, "ir: gone.mp4: there is no such file, or directory of frames"),
        (4, "rgb: a.mp4: 0 s to 9 s reaches past the end: the recording lasts 3.000 s"),
        (5, "split is 'later'; use train, val or test"),
        (6, "ir: 16_bit.mkv: it has 16-bit frames, but the other ir clips are 8-bit"),
    ]
    assert [clip["frames"] for clip in report["clips"]] == [30, 10, 10, 10]
    status, output, _ = cli("check", tmp_path / "m.csv")
    assert re.search(r"\[red\]x +1", output)
    assert output.endswith("5 error(s), 1 warning(s)\n")


def test_contact_sheet_shows_sampled_frames(cli, tmp_path):
    write_numbered_video(tmp_path / "rgb.mp4", 32, rotation=90)
    write_numbered_video(tmp_path / "ir.mkv", 64, fps=20)
    (tmp_path / "m.csv").write_text("label,rgb,ir\nx,rgb.mp4,ir.mkv\n")
    arguments = "check", tmp_path / "m.csv", "--sheet", tmp_path / "s.png", "--recipe", "driveact"
    assert cli(*arguments)[0] == 0
    rgb, ir = np.hsplit(cv2.imread(str(tmp_path / "s.png"))[-96:], 2)
    assert [read_frame_number(tile) for tile in np.hsplit(rgb[:, :768], 8)] == list(range(2, 32, 4))
    assert [read_frame_number(tile) for tile in np.hsplit(ir[:, :768], 8)] == list(range(4, 64, 8))
    assert "exists" in cli(*arguments)[2]
