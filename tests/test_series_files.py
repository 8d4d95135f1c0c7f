"""Reading time series: formats, dialects, timestamps and spans."""

import tracemalloc
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cm2ray import storage
from cm2ray.signals import series_arrays, series_text
from cm2ray.signals.channel_names import parse_channel
from cm2ray.signals.recordings import Recording
from cm2ray.signals.series import Channel, describe_channel_mismatch
from cm2ray.signals.series_reading import (
    convert_series_array,
    read_series,
    read_series_duration,
)
from cm2ray.signals.spans import Span, UnreadableClipError

# A few seconds before midnight at the end of a month.
START = datetime(2026, 5, 31, 23, 59, 58)
EPOCH_SECONDS = 1_780_271_998
# Each maps whole milliseconds to a cell.
TIME_FORMATS = [
    ("time", lambda ms: f"{ms / 1000:.4f}"),
    ("Time (ms)", lambda ms: str(ms + 700)),
    ("timestamp_us", lambda ms: str(ms * 1000)),
    ("t", lambda ms: str(ms)),
    ("Timestamp", lambda ms: f"{EPOCH_SECONDS + ms / 1000:.4f}"),
    ("timestamp", lambda ms: str(EPOCH_SECONDS * 1000 + ms)),
    ("timestamp", lambda ms: str((EPOCH_SECONDS * 1000 + ms) * 10**6)),
    ("time", lambda ms: (START + timedelta(milliseconds=ms)).isoformat()),
    ("when", lambda ms: f"{START + timedelta(milliseconds=ms)}+02:00"),
    ("time", lambda ms: f"{START + timedelta(milliseconds=ms):%H:%M:%S.%f}"),
    ("Date", lambda ms: f"{START + timedelta(milliseconds=ms):%d.%m.%Y %H:%M:%S.%f}"),
    ("time", lambda ms: f"{START + timedelta(milliseconds=ms):%m/%d/%Y %I:%M:%S.%f %p}"),
    ("elapsed", lambda ms: f"0 days 00:00:{ms / 1000:06.3f}"),
]


def read_clip(path, span=Span(), sample_rate=None):
    [(_, result)] = read_series(Recording(str(path), sample_rate), {span})
    return result


@pytest.fixture
def text_reader(tmp_path):
    def read_text(content, span=Span(), sample_rate=None):
        path = tmp_path / "series.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_clip(path, span, sample_rate)

    return read_text


def format_table(times, header="time,x"):
    return "".join([f"{header}\n", *(f"{time},{index}\n" for index, time in enumerate(times))])


@pytest.mark.parametrize(
    ("name", "shape", "seconds", "loadtxt_options"),
    [
        ("phyphox.csv", (2000, 3), 19.46, {"delimiter": ",", "skiprows": 1}),
        ("ngimu.csv", (499, 10), 9.98, {"delimiter": ",", "skiprows": 1}),
        ("ximu3.csv", (500, 6), 10.0, {"delimiter": ",", "skiprows": 1}),
        ("xsens.txt", (953, 13), 19.06, {"skiprows": 5}),
        ("pololu.txt", (1000, 11), None, {}),
    ],
)
def test_device_file_has_documented_shape_and_duration(
    real_data, name, shape, seconds, loadtxt_options
):
    path = real_data / "sensor_files" / name
    series = read_clip(path)
    assert (series.values.shape, series.warning) == (shape, "")
    # The documented durations may leave out the last sample's interval.
    assert series.seconds == pytest.approx(seconds, abs=0.025)
    assert read_series_duration(Recording(str(path))) == series.seconds
    expected = np.loadtxt(path, **loadtxt_options)[:, -shape[1] :]
    np.testing.assert_array_equal(series.values, expected.astype(np.float32))


def write_dialect(path, milliseconds, values, random):
    def choose(*options):
        return options[random.integers(len(options))]

    time_header, format_time = choose(*TIME_FORMATS)
    separator = choose(",", ";", "\t", "|", ", ", "   ")
    decimal_mark = "." if "," in separator else choose(".", ",")
    is_padded = separator == "   "
    missing_cell = "NaN" if is_padded else choose("", "NaN", "NA", "inf", "null")
    has_units_row = "(" not in time_header and not is_padded and choose(True, False)
    times = [format_time(int(ms)) for ms in milliseconds]
    if "/" not in times[0] and times[0].count(".") == 1 and ":" not in times[0]:
        times = [time.replace(".", decimal_mark) for time in times]
    columns = [[time_header, "", *times]]
    for axis, column in zip("xyz", values.T, strict=True):
        unit = choose("m/s^2", "m/s²", "m/s2")
        name = choose(f"acc_{axis}", f"Acc {axis.upper()}", f"ACC-{axis}")
        header = name if has_units_row else choose(f"{name} ({unit})", f"{name}[{unit}]")
        cells = [f"{value:.4f}".replace(".", decimal_mark) for value in column]
        columns.append([header, unit, *(cell.replace("nan", missing_cell) for cell in cells)])
    extra_columns = [
        ["Packet Counter", "", *map(str, range(len(values)))],
        ["activity", "", *["3"] * len(values)],
        ["weather", "", *["dry"] * len(values)],
    ]
    columns += [column for column in extra_columns if choose(True, False)]
    rows = list(zip(*(columns[index] for index in random.permutation(len(columns))), strict=True))
    if not has_units_row:
        del rows[1]
    quote = '"' if is_padded or choose(True, False) else ""
    ending = choose("", separator)
    lines = [
        separator.join(f"{quote}{cell}{quote}" if " " in cell else cell for cell in row) + ending
        for row in rows
    ]
    lines.insert(random.integers(5, len(lines)), choose("", "# paused", lines[0]))
    lines[:0] = choose([], ["Walking trial", ""], ["# device: 7, left wrist", "// v1.2"])
    newline = choose("\n", "\r\n", "\r")
    text = newline.join(lines) + choose("", newline, newline * 3)
    path.write_bytes(text.encode(choose("utf-8", "utf-8-sig", "utf-16")))


@pytest.mark.parametrize("seed", [*range(8), 120])
def test_every_dialect_gives_written_series(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(series_text, "_CHUNK_CHARACTERS", 3000 if seed % 2 else 2**20)
    for index in range(25):
        milliseconds = np.cumsum(
            [0, *random.choice([19, 20, 21, 400], 149, p=[0.3, 0.4, 0.29, 0.01])]
        )
        values = random.normal(size=(150, 3)).round(4)
        values[random.random(values.shape) < 0.03] = np.nan
        path = tmp_path / f"{index}.csv"
        write_dialect(path, milliseconds, values, random)
        series = read_clip(path)
        assert not isinstance(series, UnreadableClipError), (path, series)
        assert sorted(series.channels) == [Channel(f"acc_{axis}", "m/s^2") for axis in "xyz"], path
        order = np.argsort([channel.name for channel in series.channels])
        np.testing.assert_array_equal(series.values[:, order], values.astype(np.float32), path)
        # float64 resolves seconds since 1970 to a quarter of a microsecond.
        np.testing.assert_allclose(series.timestamps, milliseconds / 1000, atol=1e-6, err_msg=path)


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (",x,y\n0,1.5,2\n1,3,4\n", ["x", "y"]),
        ("x,y\n1,1.5,2\n2,3,4\n", ["x", "y"]),
        ("time,410,435\n0,1.5,2\n0.1,3,4\n", ["410", "435"]),
        ("0,1\n1.5,2.0\n3.0,4.0\n", ["0", "1"]),
        ("1.5,2\n3,4", ["0", "1"]),
        ("# x y\n1.5 2\n3 4\n", ["x", "y"]),
        ("sep=;\nx;y;label;subject_id\n1,5;2;0;7\n3;4;1;7\n;;;\n", ["x", "y"]),
        ("thumb,index\n1.5,2\n3,4\n,\n,\n", ["thumb", "index"]),
        ("time,T (°C),x,seconds_elapsed\n0,1.5,2,0\n0.1,3,4,0.1\n", ["t", "x"]),
        ("Time (s)  X (g) Y (g)\n0 1.5 2\n0.1 3 4\n", ["x", "y"]),
        (",hand,foot\nFrame,X,X\n,mm,mm\n1,1.5,2\n2,3,4\n", ["hand_x", "foot_x"]),
        ("x,y\n1.5,2\n3,4\nEnd of recording\n\0\0", ["x", "y"]),
    ],
)
def test_only_channels_are_read(text_reader, content, names):
    series = text_reader(content)
    assert [channel.name for channel in series.channels] == names
    assert series.values.tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("time,x\n", "no rows of numbers"),
        ("start,end,label\n0,1.5,walk\n2,3,sit\n", "intervals"),
        ("time,x,X\n0,1,2\n0.1,1,2\n", "2 columns are named 'x'"),
        ("time,x\n0,1\n0.1,oops\n0.2,3\n", "line 3: column 'x': 'oops' is not a number"),
        ("time,x\n0,oops\n0.1,2\n0.2,3\n", "line 2: column 'x': 'oops' is not a number"),
        ("time,x\n0,0,1,5\n0,1,2,5\n", "header has 2 names, but line 2 has 4 cells"),
        ("#DIV/0!,2,3\n1,2,3\n4,5,6\n", "line 1: column '0': '#DIV/0!' is not a number"),
        ("time,x,y\n0,(1),(2)\n0.1,1,2\n0.2,1,2\n", "line 2: column 'x'"),
        ("time,x,y\n0,1 g,2\n0.1,1 g,2\n", "'1 g' is not a number"),
        ("0.5\t1.5\twalk\n2\t3\tsit\n", "intervals"),
        ("x\n0,5\n1,5\n", "header has 1 names"),
        ("time,x (µT)\n0,1\n".encode("cp1252"), "Save it as UTF-8"),
        (b"PK\3\4\0\0\0\0\1", "NUL bytes"),
        (b"PAR1 and nothing else", "cannot be read as a table"),
        (format_table(range(0, 9000, 1000)), "could be in ms or us"),
        (format_table([5, 5, 5]), "same time in many rows"),
        (format_table([*np.arange(30) / 50] * 2), "go back by 0.58 s"),
        ("time,sensor,x\n" + "0.1,acc,1\n0.1,gyro,2\n" * 10, "alternate"),
        ("1," * 5000 + "1\n", "the limit is 4096"),
        ("1" * 2**22, "line of over 1,048,576 characters"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_ambiguous_or_corrupt_table_is_rejected_with_cause(text_reader, content, message):
    assert message in str(text_reader(content))


@pytest.mark.parametrize("lost_count", [3, 500])
@pytest.mark.parametrize(
    ("header", "lost_row", "tracked_row"),
    [
        ("x,y\n", "nan,nan\n", "1,2\n"),
        ("", "NaN NaN\n", "1 2\n"),
        ("x;y\n", ";\n", "1;2\n"),
        ("time,x,y\n", "2026-05-31 10:00:00.{:03},,\n", "2026-05-31 10:00:00.{:03},1,2\n"),
    ],
)
def test_tracking_may_be_lost_from_first_row(
    text_reader, lost_count, header, lost_row, tracked_row
):
    rows = [lost_row] * lost_count + [tracked_row] * 2
    series = text_reader(header + "".join(row.format(index) for index, row in enumerate(rows)))
    np.testing.assert_array_equal(series.values, [[np.nan] * 2] * lost_count + [[1, 2]] * 2)


def test_truncated_last_line_is_skipped_with_warning(text_reader):
    series = text_reader("time,x,y\n0,1,2\n0.1,3,4\n0.2,5")
    assert series.values.tolist() == [[1, 2], [3, 4]]
    assert "truncated" in series.warning


def test_sample_rate_decides_ambiguous_time_unit(text_reader):
    content = format_table(range(0, 4000, 1000))
    assert text_reader(content, sample_rate=1).seconds == pytest.approx(4)
    assert text_reader(content, sample_rate=1000).seconds == pytest.approx(0.004)


def test_late_rows_are_sorted_and_repeated_timestamps_are_kept(text_reader):
    series = text_reader(format_table([0.1, 0, 0.2, 0.4, 0.3, 0.4, 0.5]))
    assert series.timestamps == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.4, 0.5])
    assert series.values[:, 0].tolist() == [1, 0, 2, 4, 3, 5, 6]


def test_rows_with_whole_second_timestamps_are_spaced_evenly(text_reader, monkeypatch):
    monkeypatch.setattr(series_text, "_CHUNK_CHARACTERS", 700)
    series = text_reader(format_table(f"10:00:{index // 10:02}" for index in range(7, 204)))
    assert series.timestamps == pytest.approx(np.arange(197) / 10)
    assert "share timestamps" in series.warning


def test_counter_shows_lost_samples_and_may_wrap(text_reader):
    series = text_reader(format_table([252, 254, 255, 0, 1], "// Sample rate: 10 Hz\nCounter,x"))
    assert series.timestamps == pytest.approx([0, 0.2, 0.3, 0.4, 0.5])


def test_spans_across_chunks_match_selection_by_time(tmp_path, monkeypatch):
    monkeypatch.setattr(series_text, "_CHUNK_CHARACTERS", 300)
    ticks = np.r_[0:300, 500:800]
    (tmp_path / "a.csv").write_text(format_table(7 + ticks / 50))
    bounds = [(first, first + length) for first in range(0, 700, 13) for length in (1, 40, 100)]
    expected_rows = {
        Span(first / 50, stop / 50, "seconds"): np.flatnonzero((first <= ticks) & (ticks < stop))
        for first, stop in bounds
    }
    expected_rows |= {Span(290, 310): np.arange(290, 310), Span(): np.arange(600)}
    results = list(read_series(Recording(str(tmp_path / "a.csv")), set(expected_rows)))
    assert len(results) == len(expected_rows)
    for span, series in results:
        assert series.values[:, 0].tolist() == expected_rows[span].tolist()
        assert series.timestamps == pytest.approx(ticks[expected_rows[span]] / 50)
    assert dict(results)[Span(290, 310)][3:5] == pytest.approx((5.8, 4.4))
    assert dict(results)[Span()].seconds == pytest.approx(16)


def test_span_may_pass_end_only_by_slack(text_reader):
    content = format_table(np.arange(50) / 50)
    assert text_reader(content, Span(0.5, 1.09, "seconds")).seconds == pytest.approx(0.5)
    assert "lasts 1.000 s" in str(text_reader(content, Span(0.5, 1.2, "seconds")))
    assert "the recording has 50" in str(text_reader(content, Span(0, 51)))
    assert "no timestamps" in str(text_reader("1 2\n3 4\n", Span(0, 1, "seconds")))


@pytest.mark.parametrize(
    "time_type",
    [pa.timestamp("ms", "UTC"), pa.duration("ms"), pa.time32("ms"), pa.int32()],
    ids=str,
)
def test_parquet_reads_time_types_and_nested_channels(tmp_path, time_type):
    storage_type = pa.int32() if time_type.bit_width == 32 else pa.int64()
    table = {
        "time": pa.array([1000, 1020, 1040], storage_type).cast(time_type),
        "Speed (km/h)": pa.array([1, None, 3], pa.int8()),
        "hand": [[1.0, 2.0], None, [5.0, 6.0]],
        "label": pa.array(["a", "a", "b"]).dictionary_encode(),
        "__index_level_0__": [4, 5, 9],
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=2)
    series = read_clip(tmp_path / "a.parquet")
    assert series.channels == (("speed", "km/h"), ("hand_0", ""), ("hand_1", ""))
    assert series.timestamps == pytest.approx([0, 0.02, 0.04])
    np.testing.assert_array_equal(series.values, [[1, 1, 2], [np.nan] * 3, [3, 5, 6]])


def test_npy_file_and_array_give_same_channels(tmp_path, monkeypatch):
    monkeypatch.setattr(series_arrays, "BLOCK_VALUES", 1)
    array = np.asfortranarray(np.arange(1200, dtype=">i2").reshape(200, 3, 2))
    np.save(tmp_path / "a.npy", array)
    for series in (read_clip(tmp_path / "a.npy", sample_rate=50), convert_series_array(array, 50)):
        assert (series.channels[3].name, series.seconds) == ("1_1", pytest.approx(4))
        np.testing.assert_array_equal(series.values, np.arange(1200).reshape(200, 6))
    records = np.array([(0, [1, 2]), (20, [3, 4])], [("time_ms", "i8"), ("Acc", "f4", 2)])
    np.save(tmp_path / "a.npy", records)
    series = read_clip(tmp_path / "a.npy")
    assert (series.channels[1].name, series.seconds) == ("acc_1", pytest.approx(0.04))
    np.save(tmp_path / "a.npy", np.array([{}]))
    assert "pickled objects are not read" in str(read_clip(tmp_path / "a.npy"))


def test_clip_over_sample_limit_is_rejected():
    with pytest.raises(UnreadableClipError, match="over 1,000,000 samples"):
        convert_series_array(np.zeros(1_000_001, np.int8), None)


def test_series_is_read_from_either_storage(directory):
    storage.write_bytes(f"{directory}/a.csv", format_table([0, 0.5]).encode())
    assert read_clip(f"{directory}/a.csv").seconds == 1
    assert "no such file" in str(read_clip(f"{directory}/b.csv"))


def test_memory_does_not_grow_with_recording(tmp_path, monkeypatch):
    monkeypatch.setattr(series_text, "_CHUNK_CHARACTERS", 20_000)
    peaks = []
    for seconds in (200, 200, 1000):
        (tmp_path / "a.csv").write_text(format_table(np.arange(100 * seconds) / 100))
        spans = {Span(0, 2, "seconds"), Span(seconds - 2, seconds, "seconds")}
        tracemalloc.start()
        results = list(read_series(Recording(str(tmp_path / "a.csv")), spans))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert [len(series.values) for _, series in results] == [200, 200]
    # The first read includes imports.
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Gyroscope X (°/s)", ("gyroscope_x", "deg/s")),
        (" GYROSCOPE-x [dps]", ("gyroscope_x", "deg/s")),
        ("a_RS_S_x [m s^-2]", ("a_rs_s_x", "m/s^2")),
        ("Mag (µT) (z)", ("mag_z", "uT")),
        ("joint[3]", ("joint_3", "")),
    ],
)
def test_header_is_split_into_name_and_unit(header, expected):
    assert parse_channel(header) == expected


def test_channel_mismatch_names_missing_channel_or_other_unit():
    expected = [Channel("x", "g"), Channel("y", "g")]
    assert describe_channel_mismatch([Channel("z"), Channel("y"), expected[0]], expected) == ""
    assert "lacks the channel(s) y" in describe_channel_mismatch(expected[:1], expected)
    assert "is mg, but g" in describe_channel_mismatch([expected[0], Channel("y", "mg")], expected)
    assert "2 unnamed" in describe_channel_mismatch([Channel("0"), Channel("1")], [Channel("0")])


@pytest.mark.parametrize("stray_rows", [{150: '"walk'}, {100: '"walk', 150: 'walk"'}])
def test_stray_quotation_mark_loses_no_rows(text_reader, stray_rows):
    rows = [f"{index / 50},{index},{stray_rows.get(index, 'walk')}\n" for index in range(200)]
    series = text_reader("".join(["time,x,label\n", *rows]))
    assert series.values[:, 0].tolist() == list(range(200))


@pytest.mark.parametrize(("separator", "missing"), [(" ", "NA"), (",", '""')])
def test_missing_cells_need_no_line_by_line_parsing(text_reader, monkeypatch, separator, missing):
    monkeypatch.delattr(series_text._ChunkParser, "_parse_lines")
    rows = [("time", "x"), ("0.0", "1"), ("0.1", missing), ("0.2", "3"), ("0.3", "4")]
    series = text_reader("".join(separator.join(row) + "\n" for row in rows))
    np.testing.assert_equal(series.values[:, 0], [1, np.nan, 3, 4])


@pytest.mark.parametrize("blob_type", [pa.uuid(), pa.large_binary(), pa.binary_view()])
def test_parquet_skips_binary_columns_of_any_type(tmp_path, blob_type):
    blobs = pa.array([b"\xff" * 16] * 3, blob_type)
    pq.write_table(pa.table({"x": [1, 2, 3], "blob": blobs}), tmp_path / "a.parquet")
    assert read_clip(tmp_path / "a.parquet").values.tolist() == [[1], [2], [3]]


def test_structured_array_may_hold_any_bytes_but_no_months():
    records = np.rec.fromarrays([[1, 2], [b"\xff", b"a"]], names="x,label")
    assert convert_series_array(records, None).values.tolist() == [[1], [2]]
    records = np.rec.fromarrays([np.arange(2).astype("M8[M]"), [1, 2]], names="time,x")
    with pytest.raises(UnreadableClipError, match="give times in seconds"):
        convert_series_array(records, None)
