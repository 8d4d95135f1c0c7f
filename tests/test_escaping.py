"""Labels, column names and file names stay text in the terminal and in the files that we write."""

import csv
import io
import json
import shutil
import unicodedata
from xml.etree import ElementTree

import av
import pyarrow as pa
import pytest
import report_fixtures
from hypothesis import example, given
from hypothesis import strategies as st
from support import CM2NET_MODEL

from cm2ray.data.importers.manifest_builder import ManifestBuilder
from cm2ray.evaluation.segments import Segment, Segments
from cm2ray.report import page, spreadsheet, terminal
from cm2ray.report.segment_writers import create_segment_writer
from cm2ray.signals.table import read_table

HOSTILE_TEXT = "a\x1b]0;title\x07\x1b[2J\x9b\x08\u202e\u2066z"
ESCAPED_TEXT = r"a\x1b]0;title\x07\x1b[2J\x9b\x08\u202e\u2066z"


def find_control_characters(text):
    return [c for c in text if c != "\n" and unicodedata.category(c) in ("Cc", "Cf", "Cs")]


@given(st.text(st.characters(categories=["Cc", "Cs", "L"])))
def test_console_prints_no_control_character(text):
    output = io.StringIO()
    console = terminal.create_console(output)
    console.print(text, terminal.build_metrics_table({"test": {text: {text: 1.0}}}))
    assert find_control_characters(output.getvalue()) == []


def test_console_keeps_ordinary_text():
    output = io.StringIO()
    text = "驾驶 \u05e9\u200f \u06cc\u200c\u062e\n[red]C:\\clips"
    terminal.create_console(output).print(text)
    assert output.getvalue() == f"{text}\n"


def test_progress_bar_escapes_name_and_note(monkeypatch):
    for name, value in (("TTY_COMPATIBLE", "1"), ("TERM", "xterm"), ("COLUMNS", "200")):
        monkeypatch.setenv(name, value)
    output = io.StringIO()
    with terminal.show_progress(terminal.create_console(output), HOSTILE_TEXT, "clips") as update:
        update(1, 2, HOSTILE_TEXT)
    assert ESCAPED_TEXT in output.getvalue() and "\x1b]0;" not in output.getvalue()


def test_commands_escape_labels_and_file_names(cli, demo_manifest, tmp_path):
    clip = demo_manifest.parent / "rgb/test_moving_up_0.mp4"
    for label in (HOSTILE_TEXT, "b"):
        (tmp_path / "tree/rgb" / label).mkdir(parents=True)
        shutil.copy(clip, tmp_path / "tree/rgb" / label / f"{HOSTILE_TEXT}.mp4")
    model = shutil.copytree(CM2NET_MODEL, tmp_path / "model")
    description = (model / "model.json").read_text()
    (model / "model.json").write_text(description.replace('"moving_up"', json.dumps(HOSTILE_TEXT)))
    manifest = tmp_path / f"{HOSTILE_TEXT}.csv"
    for arguments in (
        ("import", "folders", tmp_path / "tree", "--out", manifest),
        ("check", manifest, "--sheet", tmp_path / f"{HOSTILE_TEXT}.png"),
        ("predict", model, f"rgb={clip}"),
        ("predict", model, f"rgb={clip}", "--timeline", "--threshold=0"),
    ):
        _, output, errors = cli(*arguments)
        assert ESCAPED_TEXT in output, errors
        assert find_control_characters(output + errors) == []


def test_timeline_files_stay_valid_with_control_characters(tmp_path):
    labels = [HOSTILE_TEXT, "nul\0\uffff", "00:00:07,000 --> 00:00:08,000"]
    timeline = Segments([Segment(n, n + 1, label, 0.5) for n, label in enumerate(labels)], 3, 1, 1)
    for suffix in ("svg", "srt", "vtt"):
        create_segment_writer(f"{tmp_path}/timeline.{suffix}", False)(timeline)
    assert r"nul\x00\uffff" in ElementTree.parse(tmp_path / "timeline.svg").getroot().itertext()
    for suffix in ("srt", "vtt"):
        with av.open(tmp_path / f"timeline.{suffix}") as container:
            cues = [(packet.pts, bytes(packet)) for packet in container.demux() if packet.size]
        assert [start for start, _ in cues] == [0, 1000, 2000]
        assert all(b"(50%)" in text and b"\x1b" not in text for _, text in cues)


def test_report_escapes_control_characters():
    report_data = report_fixtures.build_report_data(5, 40)
    report_data.notes = [HOSTILE_TEXT]
    for content in (
        page.render_files(report_data)["report.html"],
        page.render_splits({HOSTILE_TEXT: report_data.metrics}, report_data.metrics),
    ):
        assert ESCAPED_TEXT in content.decode()
        assert find_control_characters(content.decode()) == []


def write_results(cells, path):
    path.write_bytes(spreadsheet.encode_csv(pa.table({"clip_id": cells, "label": cells[::-1]})))


def write_manifest(cells, path):
    pairs = zip(cells, cells[::-1], strict=True)
    rows = [{"clip_id": clip_id, "label": label} for clip_id, label in pairs]
    ManifestBuilder(["clip_id", "label"], [], rows).save(str(path), force=True)


@pytest.mark.parametrize("write_csv", [write_results, write_manifest])
@given(st.lists(st.text(";\t\r\n=+-@'\" x1", max_size=8), min_size=1, max_size=6))
@example(["x;=1+1;y", "x\t@A1", 'x;"=1";y', "x\n=1", "-5", "x;'=1", "x,=1"])
def test_csv_has_no_formula_with_any_delimiter_and_reads_back(write_csv, tmp_path, cells):
    # The reader strips cells and skips empty rows.
    cells = [cell.strip() or "x" for cell in cells]
    write_csv(cells, tmp_path / "table.csv")
    text = (tmp_path / "table.csv").read_bytes().decode("utf-8-sig")
    for delimiter in ",;\t":
        for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter):
            for cell in row:
                is_number = cell[1:].isdigit() and cell.startswith("-")
                assert is_number or not cell.lstrip(" ").startswith(tuple("=+-@")), text
    table = read_table(f"{tmp_path}/table.csv", ["clip_id", "label"])
    assert [tuple(row) for _, row in table.rows] == list(zip(cells, cells[::-1], strict=True))
