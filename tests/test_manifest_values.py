"""Numbers, labels and origin columns, as spreadsheets and data frames write them."""

import json
import subprocess
import sys
from datetime import timedelta

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CM2NET_MODEL, write_numbered_video
from workbooks import write_workbook

from cm2ray.data import rules
from cm2ray.data.labels import find_similar_labels
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.data.task import Task
from cm2ray.errors import UserError
from cm2ray.model.serialization import read_metadata
from cm2ray.signals.numbers import parse_decimal, parse_seconds


@pytest.fixture
def manifest_reader(tmp_path):
    def read_text(content, *arguments):
        (tmp_path / "m.csv").write_text(content)
        manifest = read_manifest(str(tmp_path / "m.csv"), *arguments)
        manifest.raise_on_problems(manifest.problems)
        return manifest

    return read_text


@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "\u202f,", "'."]))
def test_grouped_number_parses_to_its_value(hundredths, marks):
    cell = f"{hundredths / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert parse_decimal(cell, set()) == hundredths / 100


@given(st.integers(-100_000_000, 200_000_000))
def test_duration_parses_as_python_and_pandas_write_it(milliseconds):
    duration = timedelta(milliseconds=milliseconds)
    cells = [str(duration), str(pd.Timedelta(duration))]
    if milliseconds >= 0:
        cells.append(pd.Timedelta(duration).isoformat())
    for cell in cells:
        assert parse_seconds(cell, set()) == pytest.approx(milliseconds / 1000, abs=1e-9)


@pytest.mark.parametrize(
    "cell",
    ["12:01:02.5 AM", "1899-12-30 00:01:02.500", "PT00H01M02.5S", "\uff16\uff12\uff0e\uff15"],
)
def test_duration_parses_as_spreadsheets_write_it(cell):
    assert parse_seconds(cell, set()) == 62.5


def test_fractions_of_a_day_are_rejected(manifest_reader):
    with pytest.raises(UserError, match="fraction of a day"):
        manifest_reader("rgb,start,end\na.mp4,0.000723380,0.000740741")


@pytest.mark.parametrize("cell", ["1" * 100_000 + "x", "1:" * 50_000, "9" * 400 + ":00"], ids=len)
def test_long_number_is_rejected(manifest_reader, cell):
    with pytest.raises(UserError, match="row 2: start"):
        manifest_reader(f"rgb,start\na.mp4,{cell}")


def test_long_cell_is_no_path(manifest_reader):
    assert "is no sensor" not in manifest_reader(f"rgb,note\na.mp4,{'a' * 100_000}").notes[0]


def test_target_reads_alike_in_any_subset_of_rows(manifest_reader):
    task = Task("regression", ("mass",))
    manifest = manifest_reader("rgb;mass\na.mp4;-1.250,5\nb.mp4;1,250")
    assert task.read_targets(manifest).values.tolist() == [[-1250.5], [1.25]]
    del manifest.clips[0]
    assert task.read_targets(manifest).values.tolist() == [[1.25]]


def test_three_digits_after_point_are_ambiguous_only_with_semicolons(manifest_reader):
    task = Task("regression", ("mass",))
    text = "rgb;mass\na.mp4;980\nb.mp4;1.250\nc.mp4;12.400"
    with pytest.raises(UserError, match=r"row 3: mass: '1\.250' could be a fraction or thousands"):
        task.read_targets(manifest_reader(text))
    targets = task.read_targets(manifest_reader(text.replace(";", ",")))
    assert targets.values.ravel().tolist() == [980, 1.25, 12.4]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.0", "", "2", "10.0"], ["1", "", "2", "10"]),
        (["0.5", "1.0"], ["0.5", "1.0"]),
        (["007", "1.0", "NA"], ["007", "1.0", "NA"]),
        (['"open \r\ndoor"', "open door"], ["open door", "open door"]),
    ],
)
def test_labels_get_their_clean_spelling(manifest_reader, cells, expected):
    manifest = manifest_reader("\n".join(["rgb,label", *(f"a.mp4,{cell}" for cell in cells)]))
    assert [clip.label for clip in manifest.clips] == expected


@pytest.mark.parametrize(
    ("counts", "is_reported"),
    [
        ({"wave": 5, "waev": 5}, True),
        ({"wave": 9, "wav": 1}, True),
        ({"wave": 9, "wafe": 1}, True),
        ({"drinking": 5, "drinkking": 5}, True),
        ({"sit down": 5, "sit-down": 5}, True),
        ({"öffnen": 5, "offnen": 5}, True),
        ({"walk": 5, "talk": 4}, False),
        ({"class_12": 9, "class_21": 1, "class_1": 1, "class_13": 1}, False),
        ({"speed 1.5": 9, "speed 15": 1}, False),
        ({"gesture_a": 9, "gesture_b": 8}, False),
        ({"向左挥手": 9, "向右挥手": 1}, False),
    ],
)
def test_similar_labels_are_reported(counts, is_reported):
    assert len(list(find_similar_labels(counts))) == is_reported


def test_misspelled_label_is_a_warning_with_its_row(manifest_reader):
    manifest = manifest_reader("rgb,label,split\na.mp4,wave,train\nb.mp4,waev,train")
    [problem] = rules.find_table_problems(manifest)
    assert (problem.row, problem.stops_training) == (3, False)
    assert "'waev' (1 clips) may be a misspelling of 'wave'" in problem.message


def test_origin_column_is_no_sensor_and_keeps_its_clips_in_one_split(manifest_reader, tmp_path):
    rows = ["label,rgb,source_video,file_name,thermal"]
    for number in range(40):
        (tmp_path / f"{number}.mp4").write_text(str(number))
        rows.append(f"x,{number}.mp4,day{number // 4}.mp4,IMG_{number}.MOV,gone/{number}.mp4")
    manifest = manifest_reader("\n".join(rows))
    assert manifest.modalities == ["rgb", "thermal"]
    assert "'source_video' is taken as where each clip came from" in manifest.notes[0]
    assert len({(clip.extra["source_video"], clip.split) for clip in manifest.clips}) == 10
    assert manifest_reader("\n".join(rows), ["source_video"]).modalities == ["source_video"]


def test_check_reports_label_over_token_limit_without_torch(tmp_path, tiny_clip):
    """The tokenizer gives a token for each letter, and two more."""
    write_numbered_video(tmp_path / "a.mp4", 4)
    (tmp_path / "m.csv").write_text(
        f"rgb,split,end_frame,label\na.mp4,train,2,{'a' * 75}\na.mp4,train,4,{'b' * 76}"
    )
    (tmp_path / "r.yaml").write_text(f"text: {{prefix: '', weights: {tiny_clip}}}")
    code = "import sys; sys.modules['torch'] = None; from cm2ray.cli import main; main()"
    arguments = ["check", tmp_path / "m.csv", "--json", "--recipe", tmp_path / "r.yaml"]
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True)
    [problem] = json.loads(process.stdout)["problems"]
    assert (process.returncode, problem["row"]) == (2, 3)
    assert "has 78 tokens; CLIP reads at most 77" in problem["message"]


def test_model_with_float_class_names_evaluates_and_scores_every_format(cli, tmp_path, monkeypatch):
    """Earlier releases kept the classes ``1.0`` and ``2.0`` as the manifest spelled them."""
    metadata = read_metadata(str(CM2NET_MODEL))
    sensor = metadata.modalities[0]
    labels = [float(index) for index in range(len(metadata.classes))]
    metadata = metadata.model_copy(update={"classes": list(map(str, labels))})
    for module in ("inference.evaluate", "pipeline.batch_scoring", "model.model"):
        monkeypatch.setattr(f"cm2ray.{module}.read_inference_metadata", lambda directory: metadata)
    files = [f"{index}.mp4" for index in range(len(labels))]
    for index, name in enumerate(files):
        write_numbered_video(tmp_path / name, 20 + index)
    columns = {"label": labels, sensor: files}
    write_workbook(tmp_path / "m.xlsx", {"s": [list(columns), *zip(labels, files, strict=True)]})
    (tmp_path / "parts").mkdir()
    pq.write_table(pa.table(columns), tmp_path / "parts/0.parquet")
    for name in ("m.xlsx", "parts"):
        status, output, errors = cli("evaluate", CM2NET_MODEL, tmp_path / name, "--split", "all")
        assert status == 0
        assert "does not know" not in output + errors
        assert (
            cli("score", CM2NET_MODEL, tmp_path / name, "--out", tmp_path / f"{name}.out")[0] == 0
        )
        scored_labels = pq.read_table(tmp_path / f"{name}.out")["label"].to_pylist()
        assert scored_labels == metadata.classes
