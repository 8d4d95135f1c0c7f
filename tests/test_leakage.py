"""No held-out result comes from training data."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_numbered_video

from cm2ray import UserError
from cm2ray.data import rules
from cm2ray.data.leakage import record_training_data
from cm2ray.data.manifest_reading import read_manifest, read_manifests
from cm2ray.data.manifest_splitting import SplitOptions
from cm2ray.data.overlaps import OverlapIndex
from cm2ray.data.provenance import TrainingHistory
from cm2ray.model.serialization import read_metadata, write_model
from cm2ray.model.weight_files import write_file
from cm2ray.signals.fingerprints import FileIndex, fingerprint_recordings
from cm2ray.signals.recordings import Recording, Source, identify_clips
from cm2ray.signals.spans import Span


@pytest.fixture
def row_reader(tmp_path):
    def read_rows(*lines, options=SplitOptions()):
        (tmp_path / "m.csv").write_text("\n".join(lines))
        return read_manifests(str(tmp_path / "m.csv"), options=options)[0]

    return read_rows


def get_errors(manifest):
    return [(p.row, p.message) for p in rules.find_table_problems(manifest) if p.stops_training]


def get_splits_by_subject(manifest):
    return {(clip.subject, clip.split) for clip in manifest.clips}


@pytest.mark.parametrize("column", ["subject_id", "Subject No.", "participant", "PersonID", "user"])
def test_subject_column_is_detected_under_other_names(row_reader, column):
    rows = [f"{'ab'[n % 2]},p{n // 4},{n}.mp4" for n in range(28)]
    expected = row_reader("label,subject,rgb", *rows)
    actual = row_reader(f"label,{column},rgb", *rows)
    assert get_splits_by_subject(actual) == get_splits_by_subject(expected)
    assert len(get_splits_by_subject(actual)) == 7


@pytest.mark.parametrize("column", ["subset", "Set", "phase", "used for"])
def test_split_column_is_detected_by_its_values(row_reader, column):
    manifest = row_reader(f"label,{column},rgb", "a,Test,0.mp4", "a,training,1.mp4", "b,dev,2.mp4")
    assert [clip.split for clip in manifest.clips] == ["test", "train", "val"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["label,is_test,rgb", "a,1,0.mp4"], "'is_test' looks like a split"),
        (["label,subset,phase,rgb", "a,test,train,0.mp4"], "all hold splits"),
        (["driver,operator,rgb", "a,x,0.mp4", "a,y,1.mp4"], "could each identify the subject"),
    ],
)
def test_ambiguous_split_or_subject_column_is_rejected(row_reader, lines, message):
    with pytest.raises(UserError, match=message):
        row_reader(*lines)


def test_spellings_of_a_subject_are_one_subject(row_reader):
    names = ["s1", "S1", "s_01", "S 1", "s10", "1_11", "11_1", "7", "7.0"]
    manifest = row_reader("subject,rgb", *(f"{name},{n}.mp4" for n, name in enumerate(names)))
    subjects = [clip.subject for clip in manifest.clips]
    assert [subjects.index(subject) for subject in subjects] == [0, 0, 0, 0, 4, 5, 6, 7, 7]


@pytest.mark.parametrize("duplicate", [shutil.copyfile, os.symlink, os.link])
@pytest.mark.parametrize("splits", [("train", "test"), ("train", "val"), ("val", "test")])
def test_copy_or_link_in_another_split_stops_training(row_reader, tmp_path, duplicate, splits):
    duplicate(write_numbered_video(tmp_path / "a.mp4", 10), tmp_path / "b.mp4")
    manifest = row_reader("label,split,rgb", f"x,{splits[0]},a.mp4", f"x,{splits[1]},b.mp4")
    message = f"rgb: this {splits[1]} clip is the same as the {splits[0]} clip of row 2"
    assert get_errors(manifest) == [(3, f"{message}, whose file has the same content")]


@pytest.mark.parametrize(
    ("train_range", "test_range", "overlaps"),
    [
        ("0,1,,", "1,2,,", False),
        ("0,1.2,,", "1,2,,", True),
        (",,,", "1,2,,", True),
        ("1,2,,", ",,,", True),
        ("0,1,,", ",,10,20", False),
        ("0,1,,", ",,9,20", True),
        (",,10,20", "2,3,,", False),
        (",,10,21", "2,3,,", True),
    ],
)
def test_overlap_is_detected_in_any_units(row_reader, tmp_path, train_range, test_range, overlaps):
    write_numbered_video(tmp_path / "a.mp4", 30, fps=10)
    header = "label,split,start,end,start_frame,end_frame,rgb"
    manifest = row_reader(header, f"x,train,{train_range},a.mp4", f"x,test,{test_range},a.mp4")
    assert [row for row, _ in get_errors(manifest)] == ([3] if overlaps else [])


frame_ranges = st.builds(lambda a, n: range(a, a + n), st.integers(0, 40), st.integers(1, 12))


@given(st.lists(frame_ranges, max_size=6), frame_ranges)
def test_overlap_index_agrees_with_set_intersection(ranges, query):
    index = OverlapIndex(("key", Span(r.start, r.stop), r) for r in ranges)
    actual = index.find_overlap("key", Source(Recording("a"), Span(query.start, query.stop)))
    overlapping = [r for r in ranges if set(r) & set(query)]
    assert actual in (overlapping or [None])


def test_one_clip_with_two_labels_points_to_the_range_columns(row_reader):
    manifest = row_reader("label,split,von,bis,rgb", "wave,train,0,2,a.mp4", "clap,train,2,4,a.mp4")
    [(row, message)] = get_errors(manifest)
    assert row == 3
    assert "same clip as in row 2" in message
    assert "'start' and 'end'" in message


def test_automatic_split_keeps_copies_together(row_reader, tmp_path):
    for n in range(24):
        (tmp_path / f"{n}.mp4").write_text(f"content {n % 8}")
    manifest = row_reader("label,rgb", *(f"a,{n}.mp4" for n in range(24)))
    assert len({(n % 8, clip.split) for n, clip in enumerate(manifest.clips)}) == 8


@pytest.mark.parametrize("column", ["subject", "note"])
@pytest.mark.parametrize("added_count", [0, 1, 3, 13])
def test_grown_manifest_never_tests_on_recorded_data(row_reader, column, added_count):
    def read_rows(count, options=SplitOptions()):
        rows = (f"a,s{n},{n}.mp4" for n in range(count))
        return row_reader(f"label,{column},rgb", *rows, options=options)

    def get_rows(manifest, *splits):
        return {clip.row for clip in manifest.clips if clip.split in splits}

    before = read_rows(7)
    history = TrainingHistory([record_training_data(before, b"salt")])
    after = read_rows(7 + added_count, SplitOptions(history=history))
    assert get_rows(after, "test")
    assert not get_rows(after, "test") & get_rows(before, "train", "val")
    if added_count == 0:
        assert [c.split for c in after.clips] == [c.split for c in before.clips]


def test_training_record_holds_no_names_and_depends_on_its_salt(row_reader, tmp_path):
    (tmp_path / "kitchen.mp4").write_text("content")
    manifest = row_reader("subject,split,rgb", "Margarethe,train,kitchen.mp4")
    first, second = (record_training_data(manifest, salt) for salt in (b"one", b"two"))
    [fingerprint] = manifest.get_fingerprints().values()
    for text in ("argarethe", "kitchen", fingerprint):
        assert text.encode() not in first
    assert first.replace(b"one", b"two") != second
    assert TrainingHistory([first]).find_subject("MARGARETHE") == "train"


@pytest.fixture
def row_evaluator(model, demo_manifest, tmp_path, cli):
    """Evaluates a model whose record has subject s1 and the clip ``train_moving_left_0``."""
    clips = demo_manifest.parent / "rgb"

    def write_manifest(header, rows):
        with (tmp_path / "m.csv").open("w") as file:
            writer = csv.writer(file)
            writer.writerow([*header.split(","), "label", "rgb"])
            for *cells, name in rows:
                copy = shutil.copy(clips / f"{name}.mp4", tmp_path / f"copy-{name}.mp4")
                writer.writerow([*cells, "moving_left", copy])
        return str(tmp_path / "m.csv")

    trained = read_manifest(
        write_manifest("subject,split", [["s1", "train", "train_moving_left_0"]])
    )
    weights = shutil.copytree(model, tmp_path / "weights")
    record = write_file(str(weights), "training", record_training_data(trained, b"salt"))
    metadata = read_metadata(str(model)).model_copy(update={"training_records": [record]})
    write_model(metadata, str(weights), str(tmp_path / "model"))

    def evaluate(header, rows, *options):
        manifest = write_manifest(header, rows)
        status, output, errors = cli("evaluate", tmp_path / "model", manifest, "--json", *options)
        return json.loads(output)["rgb"]["clips"] if status == 0 else None, errors

    return evaluate


def test_evaluate_excludes_trained_subjects_and_content(row_evaluator):
    rows = [
        ["S1", "test", "test_moving_left_0"],
        ["s2", "test", "train_moving_left_0"],
        ["s2", "test", "test_moving_left_1"],
    ]
    clip_count, notes = row_evaluator("subject,split", rows)
    assert clip_count == 1
    assert "2 test clip(s) are excluded" in notes
    assert "(rows 2, 3)" in notes
    assert row_evaluator("subject,split", rows, "--include-trained-subjects")[0] == 2
    assert "no test clip is left" in row_evaluator("subject,split", rows[:2])[1]
    clip_count, notes = row_evaluator("subject,split", rows, "--split", "all")
    assert clip_count == 3
    assert "2 of these 3 clips" in notes


def test_evaluate_keeps_explicit_within_subject_split(row_evaluator):
    rows = [["s1", "train", "train_moving_left_0"], ["s1", "test", "test_moving_left_0"]]
    assert row_evaluator("subject,split", rows)[0] == 1


def test_evaluate_rejects_frames_shared_between_splits(row_evaluator):
    rows = [["val", "val_moving_left_0"], ["test", "val_moving_left_0"]]
    assert "row 3: rgb: this test clip is the same as the val" in row_evaluator("split", rows)[1]


def test_evaluate_uses_or_rejects_the_requested_part(row_evaluator):
    rows = [["test", "test", "test_moving_left_0"], ["test", "val", "test_moving_left_1"]]
    assert row_evaluator("split,split_1", rows)[0] == 2
    assert row_evaluator("split,split_1", rows, "--part", "Split 1")[0] == 1
    for header in ("split,note", "split_0,note"):
        assert "--part is 'split_1'" in row_evaluator(header, rows, "--part", "split_1")[1]


@pytest.mark.parametrize("is_directory", [False, True])
def test_files_that_swap_names_get_new_cache_keys(tmp_path, is_directory):
    paths = [tmp_path / f"data/{name}" for name in "ab"]
    for path in paths:
        file = path / "0.bmp" if is_directory else path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(path.name)
        os.utime(file, (0, 0))

    def get_keys():
        index = FileIndex(str(tmp_path / "files.json"))
        sources = [Source(Recording(str(path))) for path in paths]
        refs = identify_clips(sources, index.get_metadata)
        index.save()
        return [refs[source].key for source in sources]

    def swap_names():
        spare = paths[0].rename(tmp_path / "spare")
        paths[1].rename(paths[0])
        spare.rename(paths[1])

    original_keys = get_keys()
    paths[0].chmod(0o700)
    assert get_keys() == original_keys
    swap_names()
    assert not set(get_keys()) & set(original_keys)
    swap_names()
    assert get_keys() == original_keys


def test_fingerprint_is_the_same_on_disk_and_on_s3(tmp_path, bucket):
    from cm2ray import storage

    content = np.random.default_rng(0).bytes(500_000)
    contents = {
        f"{tmp_path}/a": content,
        f"{bucket}/b": content,
        f"{bucket}/c": content[:-1] + b"x",
    }
    for uri, file_content in contents.items():
        storage.write_bytes(uri, file_content)
    local, remote, changed = map(fingerprint_recordings(contents).get, contents)
    assert local == remote != changed
