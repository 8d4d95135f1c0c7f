"""Manifests as workbooks, as Parquet parts and in other encodings, and their size limits."""

import csv
import io
import random
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from workbooks import Formula, Merged, format_ods_row, write_ods, write_workbook

from cm2ray import storage
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.errors import UserError
from cm2ray.signals.spans import Span
from cm2ray.signals.table import read_table
from cm2ray.signals.text_encoding import decode_text

KNOWN_COLUMNS = {"label", "rgb"}
each_workbook_format = pytest.mark.parametrize("name", ["m.xlsx", "m.ods"])


def read_rows(path):
    return read_table(str(path), KNOWN_COLUMNS).rows


@each_workbook_format
def test_workbook_cells_give_clean_clips(tmp_path, name):
    clip_rows = [
        *([f"Title {number}"] for number in range(50)),
        [],
        ["Label", "RGB", "Start", "End", "Start Frame", "End Frame"],
        [Merged("挥手", 2), "a.mp4", timedelta(seconds=62.5), timedelta(seconds=3725.25)],
        [None, "b.mp4", 1.125, Formula("=C54+2", 3.125)],
        [],
        [1, "c.mp4", "", "", 30, 60],
        ["007", "d.mp4", 0.1 + 0.2, 1250],
    ]
    sheets = {"Classes": [["label", "split", "subject"], ["wave"]], "Clips": clip_rows, "Empty": []}
    write_workbook(tmp_path / name, sheets)
    manifest = read_manifest(str(tmp_path / name))
    assert manifest.problems == []
    assert [(clip.row, clip.label, clip.sources["rgb"].span) for clip in manifest.clips] == [
        (53, "挥手", Span(62.5, 3725.25, "seconds")),
        (54, "挥手", Span(1.125, 3.125, "seconds")),
        (56, "1", Span(30, 60, "frames")),
        (57, "007", Span(0.3, 1250, "seconds")),
    ]
    assert "The sheet 'Clips'" in manifest.notes[0]


@each_workbook_format
def test_random_workbook_keeps_its_times(tmp_path, name):
    rng = random.Random(0)
    starts = [rng.randrange(80_000_000) / 1000 for _ in range(200)]
    rows = [["a.mp4", rng.choice([start, timedelta(seconds=start)])] for start in starts]
    write_workbook(tmp_path / name, {"Clips": [["rgb", "start"], *rows]})
    clips = read_manifest(str(tmp_path / name)).clips
    assert [clip.sources["rgb"].span.start for clip in clips] == starts


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        (
            {"train": [["label", "rgb"], ["x", "a.mp4"]], "test": [["rgb"], ["b.mp4"]]},
            "the sheets 'train', 'test' could each be the table",
        ),
        ({"s": [["rgb", "end"], ["a.mp4", timedelta(minutes=62)]]}, "could mean minutes and sec"),
        ({"s": [["rgb", "end"], ["a.mp4", Formula("=1+1", "")]]}, "no stored results"),
        ({"s": [["rgb", "start"], ["a.mp4", Formula("=1+1", 0)]]}, "no stored results"),
        ({"s": [["rgb", "label"], ["a.mp4", Formula("=NA()", "#N/A")]]}, "row 2: label is #N/A"),
    ],
)
def test_ambiguous_workbook_error_names_cause(tmp_path, sheets, message):
    write_workbook(tmp_path / "m.xlsx", sheets)
    with pytest.raises(UserError, match=message):
        manifest = read_manifest(str(tmp_path / "m.xlsx"))
        manifest.raise_on_problems(manifest.problems)


def test_hidden_sheet_and_formatted_empty_cells_are_ignored(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "m.xlsx") as workbook:
        for name in ("new", "old"):
            sheet = workbook.add_worksheet(name)
            sheet.write_column(0, 0, ["rgb", f"{name}.mp4"])
            sheet.write_blank(1_048_575, 16_383, None, workbook.add_format({"bold": True}))
        sheet.hide()
    assert read_rows(tmp_path / "m.xlsx") == [(2, ["new.mp4"])]


def test_workbook_that_expands_beyond_limit_is_rejected(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "m.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "rgb")
        sheet.write(3000, 16_383, "a stray cell")
    write_ods(
        tmp_path / "m.ods", {"s": format_ods_row(["rgb"]) + format_ods_row(["x" * 999], 9999)}
    )
    for name in ("m.xlsx", "m.ods"):
        with pytest.raises(UserError, match="expand beyond the limit"):
            read_rows(tmp_path / name)


def test_parquet_parts_are_read_in_numeric_order(directory):
    for number in range(12):
        columns = {"label": [f"{number:03}"], "rgb": [f"{number}.mp4".encode()]}
        content = io.BytesIO()
        pq.write_table(pa.table(columns).select([number % 2, 1 - number % 2]), content)
        storage.write_bytes(f"{directory}/m/part.{number}.parquet", content.getvalue())
    for name in ("_SUCCESS", ".part.0.parquet", "_temporary/part.parquet"):
        storage.write_bytes(f"{directory}/m/{name}", b"")
    clips = read_manifest(f"{directory}/m").clips
    assert [(clip.row, clip.label, clip.sources["rgb"].recording.uri) for clip in clips] == [
        (number + 1, f"{number:03}", f"{directory}/{number}.mp4") for number in range(12)
    ]


def test_parquet_partitions_become_columns(tmp_path):
    table = pa.table({"rgb": ["a.mp4", "b.mp4", "c.mp4"], "label": ["007", "a/b c", None]})
    options = {"format": "parquet", "partitioning": ["label"], "partitioning_flavor": "hive"}
    ds.write_dataset(table, tmp_path / "m", **options)
    rows = sorted(cells for _, cells in read_rows(tmp_path / "m"))
    assert rows == [["a.mp4", "007"], ["b.mp4", "a/b c"], ["c.mp4", ""]]


def test_inconsistent_parquet_part_is_named(tmp_path):
    pq.write_table(pa.table({"rgb": ["a.mp4"], "label": ["x"]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"rgb": ["b.mp4"]}), tmp_path / "2.parquet")
    with pytest.raises(UserError, match=r"2\.parquet differ in the column 'label'"):
        read_rows(tmp_path)
    (tmp_path / "2.parquet").write_bytes(b"PAR1 truncated")
    with pytest.raises(UserError, match=r"2\.parquet is corrupt"):
        read_rows(tmp_path)


def repeat_text(text, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (repeat_text("x" * 50_000, 100_000), {}),
        (repeat_text("a.mp4", 1_000_000), {}),
        (pa.ListArray.from_arrays([0, 100_000], repeat_text("x" * 50_000, 100_000)), {}),
        (["x" * 50_000] * 200, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
    ids=["long text", "many rows", "list", "delta encoding"],
)
def test_small_parquet_file_of_repeated_text_is_rejected(tmp_path, column, options):
    path = tmp_path / "m.parquet"
    options = {"compression": "zstd", "store_schema": False, **options}
    pq.write_table(pa.table({"rgb": column}), path, **options)
    with pytest.raises(UserError, match="its cells expand to over"):
        read_rows(path)


@given(
    notes=st.lists(st.text('a,;"\n ', max_size=12).map(str.strip), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t"),
)
def test_csv_cells_with_line_breaks_round_trip(tmp_path_factory, notes, separator):
    rows = [[f"{index}.mp4", note] for index, note in enumerate(notes)]
    path = tmp_path_factory.getbasetemp() / "line_breaks.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["rgb", "label"], *rows])
    assert read_rows(path) == list(enumerate(rows, start=2))


def test_title_rows_and_empty_rows_do_not_count_as_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("cm2ray.signals.table_limits.MAX_ROWS", 1)
    titles = f"{'A long title ' * 300};\n" * 50
    (tmp_path / "m.csv").write_text(f"sep=;\n{titles}label;rgb\nx;a.mp4\n" + ";\n" * 1000)
    assert read_rows(tmp_path / "m.csv") == [(53, ["x", "a.mp4"])]


@given(
    text=st.text(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
)
def test_unicode_encodings_round_trip(text, encoding):
    assert decode_text(f"label,{text}".encode(encoding)) == f"label,{text}"


@pytest.mark.parametrize(
    ("label", "encoding"),
    [
        ("café", "cp1252"),
        ("挥手", "gbk"),
        ("手を振る", "cp932"),
        ("점프", "cp949"),
        ("жизнь", "cp1251"),
    ],
)
def test_code_page_is_rejected_with_its_line(tmp_path, label, encoding):
    (tmp_path / "m.csv").write_text(f"rgb,label\na.mp4,x\nb.mp4,{label}\n", encoding)
    with pytest.raises(UserError, match=r"m\.csv: line 3 is not valid UTF-8.* Save it as UTF-8"):
        read_rows(tmp_path / "m.csv")
