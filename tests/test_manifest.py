import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cm2ray.data import rules
from cm2ray.data.importers.manifest_builder import ManifestBuilder
from cm2ray.data.manifest_reading import read_manifest, read_manifests
from cm2ray.errors import UserError
from cm2ray.signals import table_limits
from cm2ray.signals.spans import Span

CLEAN = """clip_id,label,split,start,end,rgb
a,007,train,0.5,62.5,day 1/a.mp4
b,NA,val,62.5,64,day 1/a.mp4
c,None,test,1.25,2,b.mp4
d,Tür öffnen,train,,,c.mp4
"""
EXPECTED = [
    ("a", "007", "train", "day 1/a.mp4", Span(0.5, 62.5, "seconds")),
    ("b", "NA", "val", "day 1/a.mp4", Span(62.5, 64, "seconds")),
    ("c", "None", "test", "b.mp4", Span(1.25, 2, "seconds")),
    ("d", "Tür öffnen", "train", "c.mp4", Span()),
]
SEMICOLONS = CLEAN.replace(",", ";")
VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".5", ",5").replace(".25", ",25"),
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"')
    .replace("62.5", '"62,5"')
    .replace("1.25", '"1,25"'),
    "excel's hint": "sep=;\n" + SEMICOLONS,
    "title": "Clips, by label; recorded in May,,,,,\n,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "header case": CLEAN.replace(
        "clip_id,label,split,start,end,rgb", "Clip ID, Label,SPLIT,Start,End,RGB "
    ),
    "split names": CLEAN.replace("val", "Validation").replace("train", "Train"),
    "timestamps": CLEAN.replace("62.5", "00:01:02.5").replace("64", "1:04"),
    "backslashes": CLEAN.replace("/", "\\").replace("b.mp4", ".\\b.mp4"),
    "two files joined": CLEAN.replace("c,None", CLEAN.splitlines()[0] + "\nc,None"),
    "old mac": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
}


@pytest.fixture
def manifest_reader(tmp_path):
    def read_text(content, *arguments):
        if isinstance(content, str):
            content = content.encode()
        (tmp_path / "m.csv").write_bytes(content)
        return read_manifest(str(tmp_path / "m.csv"), *arguments)

    return read_text


def summarize_clips(manifest, directory):
    assert manifest.problems == []
    rows = []
    for clip in manifest.clips:
        recording, span = clip.sources["rgb"]
        path = recording.uri.removeprefix(f"{directory}/")
        rows.append((clip.clip_id, clip.label, clip.split, path, span))
    return rows


@pytest.mark.parametrize("name", VARIANTS)
def test_csv_variant_is_read_like_clean_file(manifest_reader, tmp_path, name):
    assert summarize_clips(manifest_reader(VARIANTS[name]), tmp_path) == EXPECTED


def test_parquet_manifest_is_read_like_csv(tmp_path):
    ids, labels, splits, files, _ = zip(*EXPECTED, strict=True)
    times = [[0.5, 62.5, 1.25, float("nan")], [62.5, 64, 2, None]]
    names = CLEAN.splitlines()[0].split(",")
    pq.write_table(pa.table([ids, labels, splits, *times, files], names), tmp_path / "m.parquet")
    assert summarize_clips(read_manifest(str(tmp_path / "m.parquet")), tmp_path) == EXPECTED


@given(st.lists(st.text("aé日Ж'\"=+-@,;|\t 0.", min_size=1).map(str.strip), min_size=1, max_size=4))
def test_label_round_trips_through_manifest(tmp_path_factory, labels):
    directory = tmp_path_factory.getbasetemp()
    rows = [{"label": label, "rgb": f"{directory}/{n}.mp4"} for n, label in enumerate(labels)]
    ManifestBuilder(["label", "rgb"], ["rgb"], rows).save(f"{directory}/any.csv", force=True)
    assert [clip.label for clip in read_manifest(f"{directory}/any.csv").clips] == labels
    assert not any(
        line.lstrip('"').startswith(tuple("=+-@"))
        for line in (directory / "any.csv").read_text().splitlines()
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "label;start;rgb\nx;1,250;a.mp4",
            "row 2: start: '1,250' could be a fraction or thousands",
        ),
        ("label;start;end;rgb\nx;2,5;1.250;a.mp4", "'1.250' could be a fraction or thousands"),
        ("label,start,rgb\nx,1,5,a.mp4\ny,2,b.mp4", "row 2: it has 4 cells but the header has 3"),
        ("label,start,end,rgb\nx,3,2,a.mp4", r"end \(2\) must be after start \(3\)"),
        ("label,start,rgb\nx,nan,a.mp4", "'nan' is not a number"),
        ("label,rgb_end_frame,rgb\nx,2.5,a.mp4", "'2.5' is not a frame number"),
        ("label,split,rgb\nx,train,a.mp4\n\nx,,b.mp4", "row 4: split is ''"),
        ("label,rgb\nx,a.mp4\nx,", "row 3: it names no file"),
        ("label,rgb\nx,https://example.org/a.mp4", "row 2: .* only local paths and s3://"),
        ("label,Start (s),rgb\nx,1,a.mp4", r"'start_\(s\)' looks like a clip's range"),
        ("label,frame_start,rgb\nx,1,a.mp4", "looks like a clip's range"),
        ("label,Start Time (s),rgb\nx,1,a.mp4", "looks like a clip's range"),
        ("label,EndFrame,rgb\nx,1,a.mp4", "looks like a clip's range"),
        ("label,start_rgb,rgb\nx,1,a.mp4", "as 'rgb_start' in seconds"),
        ("label,start,duration,rgb\nx,1,2,a.mp4", "Give the end as 'end'"),
        ("rgb,rgb_start,ir,ir_start_time\na.mp4,1,b.mp4,2", "as 'ir_start' in seconds"),
        ("label,start,end,rgb\nx,,2,a.mp4", "end is set but start is not"),
        ("start,end,rgb,rgb_start\n1,2,a.mp4,1.2", "rgb_start is set but rgb_end is not"),
        ("start_frame,end,rgb\n10,2,a.mp4", "start_frame is set but end_frame is not"),
        ('rgb,note\na.mp4,"oops\nb.mp4,', "row 2 opens a quotation mark"),
        ("label,rgb\nx\0,a.mp4", "NUL bytes"),
        ("label,rgb,Label\nx,a.mp4,y", "2 columns are named 'label'"),
        ('label,rgb\n"x,a.mp4\ny,b.mp4\nz,c.mp4', "row 2 opens a quotation mark"),
        ("x,a.mp4\ny,b.mp4", "found no header row"),
        ("label,rgb\n", "no clips"),
        (b"PK\x03\x04 a workbook", "does not open as a workbook"),
    ],
)
def test_invalid_manifest_raises_error_naming_cause(manifest_reader, content, message):
    with pytest.raises(UserError, match=message):
        manifest = manifest_reader(content)
        manifest.raise_on_problems(manifest.problems)


def test_manifest_over_row_limit_is_rejected(manifest_reader, monkeypatch):
    monkeypatch.setattr(table_limits, "MAX_ROWS", 3)
    with pytest.raises(UserError, match="more than the limit of 3 rows"):
        manifest_reader(CLEAN)


def test_sensor_range_and_offset_override_shared_range(manifest_reader):
    [clip] = manifest_reader(
        "label,start,end,rgb,ir,ir_offset,depth,depth_start_frame,depth_end_frame,nir,nir_start,nir_end,light\n"
        'x,1,2,a.mp4,b.mp4,-0.25,c.mkv,30,60.0,d.mp4,7,"1,008.5",dusk'
    ).clips
    assert {name: source.span for name, source in clip.sources.items()} == {
        "rgb": Span(1, 2, "seconds"),
        "ir": Span(0.75, 1.75, "seconds"),
        "depth": Span(30, 60, "frames"),
        "nir": Span(7, 1008.5, "seconds"),
    }
    assert clip.extra == {"light": "dusk"}


def test_manifest_ignores_unrelated_columns_and_unselected_sensors(manifest_reader):
    text = (
        "label,rgb,duration,first_name,url,ir,ir_end_frame\nx,a.mp4,3,Al,https://a/b.mp4,b.mp4,-1"
    )
    assert manifest_reader(text, ["rgb"]).problems == []
    assert manifest_reader(text).modalities == ["rgb", "ir"]


def test_column_with_missing_directories_is_kept_or_reported(manifest_reader):
    manifest = manifest_reader("label,rgb,depth,lidar\nx,a.mp4,frames/1,scans/1")
    assert manifest.modalities == ["rgb", "depth"]
    assert "'lidar' is no sensor" in manifest.notes[0]


def test_unicode_is_normalized_in_labels_but_not_in_paths(manifest_reader):
    [clip] = manifest_reader("label,rgb\no\u0308ffnen,o\u0308ffnen.mp4").clips
    assert clip.label == "öffnen"
    assert clip.sources["rgb"].recording.uri.endswith("o\u0308ffnen.mp4")


def test_unknown_modality_error_suggests_nearest_column(manifest_reader):
    with pytest.raises(UserError, match=r"no column for 'rbg'.*Did you mean 'rgb'"):
        manifest_reader(CLEAN, ["rbg"])


@pytest.mark.parametrize("unit", ["subject", "source recording"])
def test_automatic_split_keeps_groups_together_in_any_row_order(manifest_reader, unit):
    def format_row(n):
        subject, file = (f"s{n // 6}", n) if unit == "subject" else ("", n // 6)
        return f"{n},{'ab'[n % 2]},{subject},{file}.mp4,{n}-ir.mp4"

    def read_splits(numbers, *modalities):
        manifest = manifest_reader(
            "\n".join(["clip_id,label,subject,rgb,ir", *map(format_row, numbers)]), *modalities
        )
        assert f"split by {unit}: 84 train, 18 val, 18 test" in manifest.notes[0]
        return {int(clip.clip_id): clip.split for clip in manifest.clips}

    splits = read_splits(range(120))
    assert all(splits[n] == splits[n // 6 * 6] for n in splits)
    assert read_splits(random.Random(0).sample(range(120), 120), ["ir"]) == splits


def test_automatic_split_stratifies_single_class_recordings(manifest_reader):
    clips = manifest_reader(
        "\n".join(["label,rgb", *(f"{'abc'[n % 3]},{n}.mp4" for n in range(12))])
    ).clips
    assert len({(clip.label, clip.split) for clip in clips}) == 9


def test_numbered_split_columns_give_one_manifest_each(tmp_path):
    path = tmp_path / "m.csv"
    path.write_text("label,split_0,split_1,rgb\nx,train,test,a.mp4\ny,val,,b.mp4\n")
    parts = {m.split_column: [clip.split for clip in m.clips] for m in read_manifests(str(path))}
    assert parts == {"split_0": ["train", "val"], "split_1": ["test"]}
    with pytest.raises(UserError, match="choose one of split_0, split_1"):
        read_manifest(str(path))


def test_table_problems_are_reported_by_row(manifest_reader):
    manifest = manifest_reader(
        "clip_id,label,subject,split,start,end,rgb\n"
        "1,wave,s1,train,0,2,a.mp4\n"
        "1,wave,s1,train,2,4,a.mp4\n"
        "3,Wave,s1,train,6,8,a.mp4\n"
        "4,clap,s2,val,0,2,b.mp4\n"
        "5,wave,s1,test,4,6,a.mp4\n"
        "6,wave,s3,test,0,2,a.mp4\n"
        "7,wave,s3,test,7,9,a.mp4\n"
    )
    assert sorted(rules.find_table_problems(manifest)) == [
        (3, "clip_id '1' is also that of row 2", True),
        (4, "the label 'Wave' differs from 'wave' (row 2) only by case or spacing", True),
        (5, "the class 'clap' is absent from train, so its clips count as wrong", False),
        (
            6,
            "the subject 's1' is in both train and test, "
            "so the results do not show how new people fare",
            False,
        ),
        (7, "rgb: this test clip is the same as the train clip of row 2", True),
        (8, "rgb: this test clip overlaps the train clip of row 4", True),
    ]


def test_automatic_split_holds_out_clips_when_few_are_labelled(tmp_path):
    rows = [f"{'wave' if n == 0 else ''},s{n % 7},{n}.mp4" for n in range(7)]
    (tmp_path / "m.csv").write_text("\n".join(["label,subject,rgb", *rows]))
    clips = read_manifest(str(tmp_path / "m.csv")).clips
    assert sorted(clip.split for clip in clips if clip.split != "train") == ["test", "val"]
