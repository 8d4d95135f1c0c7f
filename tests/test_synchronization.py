"""Offsets and drifts: their columns, their estimation, `cm2ray sync` and training's check."""

import csv
import json
import tracemalloc
import wave

import numpy as np
import pytest
from scipy import ndimage
from support import upload

from cm2ray.data.demo import write_video
from cm2ray.data.manifest_reading import read_manifest, read_manifests
from cm2ray.data.synchronization import activity_cache
from cm2ray.data.synchronization.activity import STEPS_PER_SECOND, Activity, read_activity
from cm2ray.data.synchronization.alignment import align_manifest
from cm2ray.data.synchronization.estimation import estimate_clock
from cm2ray.data.timing import Clock
from cm2ray.signals.durations import read_duration
from cm2ray.signals.recordings import Recording
from cm2ray.signals.spans import Span

SECONDS = 200
SCENE_MARGIN_SECONDS = 200
IDENTITY = Clock()
# The accuracy that docs/sync.md states for two tables.
TOLERANCE_SECONDS = 0.1


def sample_intensity(scene, clock, seconds, sample_rate):
    """The irregular bursts of the scene with the seed ``scene``, as a sensor samples them."""
    sample_times = np.arange(round(seconds * sample_rate)) / sample_rate
    noise = np.random.default_rng(scene).normal(size=10 * round(seconds + 2 * SCENE_MARGIN_SECONDS))
    intensities = np.exp(4 * ndimage.gaussian_filter1d(noise, 3))
    scene_times = np.arange(len(noise)) / 10 - SCENE_MARGIN_SECONDS
    return np.interp(clock.to_reference_time(sample_times), scene_times, intensities)


def create_activity(scene, clock=IDENTITY, seconds=SECONDS, seed=0):
    intensities = sample_intensity(scene, clock, seconds, STEPS_PER_SECOND)
    values = intensities * np.random.default_rng([scene, seed]).gamma(8, size=len(intensities))
    return Activity(values.astype(np.float32), seconds, True)


def write_table(path, scene, clock=IDENTITY, seconds=SECONDS, header="time,x,y,z"):
    intensities = sample_intensity(scene, clock, seconds, 25)
    rng = np.random.default_rng(list(path.name.encode()))
    values = intensities[:, None] * rng.normal(size=(len(intensities), 3))
    rows = np.column_stack([np.arange(len(values)) / 25, values])
    np.savetxt(path, rows, "%.3f", ",", header=header, comments="")


def write_camera(path, scene, seconds, bit_count):
    intensities = sample_intensity(scene, IDENTITY, seconds, 10).clip(0, 8)
    noise = np.random.default_rng(0).uniform(-1, 1, (len(intensities), 8, 8))
    frames = 2 ** (bit_count - 1) * (1 + noise * intensities[:, None, None] / 9)
    pixel_format = "gray" if bit_count == 8 else "gray16le"
    write_video(str(path), frames.astype(f"uint{bit_count}"), 10, "ffv1", pixel_format)


def write_audio(path, scene, clock, seconds):
    intensities = sample_intensity(scene, clock, seconds, 4000)
    samples = 300 * intensities * np.random.default_rng(0).normal(size=len(intensities))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 4000, 0, "NONE", ""))
        file.writeframes(samples.clip(-30_000, 30_000).astype(np.int16).tobytes())


def write_manifest(directory, text):
    (directory / "m.csv").write_text(text)
    return str(directory / "m.csv")


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def assert_clocks_agree(actual, expected, seconds=SECONDS):
    times = np.array([max(-expected.offset, 0), seconds])
    expected_times = expected.to_sensor_time(times)
    assert actual.to_sensor_time(times) == pytest.approx(expected_times, abs=TOLERANCE_SECONDS)


@pytest.fixture
def tables(tmp_path):
    """``a.csv`` is the reference. The other names say how each relates to it."""
    write_table(tmp_path / "a.csv", 0)
    write_table(tmp_path / "aligned.csv", 0)
    write_table(tmp_path / "late.csv", 0, Clock(-12.5))
    write_table(tmp_path / "early.csv", 0, Clock(4))
    write_table(tmp_path / "other.csv", 1)
    return tmp_path


@pytest.fixture
def decoded_uris(monkeypatch):
    uris = []

    def read_and_record(recording, kind):
        uris.append(recording.uri)
        return read_activity(recording, kind)

    monkeypatch.setattr(activity_cache, "read_activity", read_and_record)
    return uris


@pytest.mark.parametrize(
    ("cells", "span", "clocks"),
    [
        ("100,200,2,0.001", Span(102.1, 202.2, "seconds"), {}),
        ("100,200,,", Span(100, 200, "seconds"), {}),
        (",,2,0.001", Span(2, None, "seconds"), {"b": Clock(2, 0.001)}),
        (",,-2,", Span(), {"b": Clock(-2)}),
        (",,,-1e-3", Span(), {"b": Clock(0, -0.001)}),
        (",,0,0", Span(), {}),
    ],
)
def test_offset_and_drift_apply_to_range_or_become_clock(tmp_path, cells, span, clocks):
    path = write_manifest(tmp_path, f"a,b,start,end,b_offset,b_drift\na.npy,b.npy,{cells}\n")
    [clip] = read_manifest(path).clips
    assert (clip.sources["b"].span, clip.clocks, clip.extra) == (span, clocks, {})


def test_manifest_rejects_large_drift_and_drift_on_frames(tmp_path):
    text = "a,start_frame,end_frame,a_drift,label\na.npy,,,1.0010\na.npy,0,5,0.001\n"
    [manifest] = read_manifests(write_manifest(tmp_path, text), options=None)
    assert "0.001 is 0.1%" in manifest.problems[0].message
    assert "the range is in frames" in manifest.problems[1].message


@pytest.mark.parametrize("seed", range(12))
def test_estimate_recovers_random_clock_and_rejects_other_scene(seed):
    rng = np.random.default_rng(seed)
    seconds = rng.uniform(300, 1500)
    clock = Clock(rng.uniform(-60, 60), rng.choice([-0.001, 0, 0.001]))
    reference = create_activity(seed, seconds=seconds)
    estimate = estimate_clock(reference, create_activity(seed, clock, seconds, 1), IDENTITY)
    assert_clocks_agree(estimate.clock, clock, seconds)
    aligned = create_activity(seed, seconds=seconds, seed=1)
    assert estimate_clock(reference, aligned, IDENTITY).clock == IDENTITY
    unrelated = create_activity(seed + 100, seconds=seconds)
    assert estimate_clock(reference, unrelated, IDENTITY).verdict == "unrelated"


@pytest.mark.parametrize(("clock", "seconds"), [(Clock(-41.3, 0.001), 14_400), (Clock(150), 400)])
def test_estimate_follows_long_drift_and_offset_over_a_minute(clock, seconds):
    reference = create_activity(0, seconds=seconds)
    estimate = estimate_clock(reference, create_activity(0, clock, seconds, 1), IDENTITY)
    assert_clocks_agree(estimate.clock, clock, seconds)


def test_uninformative_activity_is_undecided():
    steps = np.arange(SECONDS * STEPS_PER_SECOND)
    periodic = np.exp(2 * np.sin(steps / 10))
    single_event = 0.01 + (abs(steps - 900) < 20)
    bursts = create_activity(0).values
    curve_pairs = [
        (periodic, np.roll(periodic, 15)),
        (periodic, bursts),
        (single_event, np.roll(single_event, 400)),
        (bursts, np.zeros(len(steps))),
        (bursts, np.ones(len(steps))),
        (bursts, np.full(len(steps), np.nan)),
        (bursts, np.random.default_rng(0).gamma(8, size=len(steps))),
        (bursts, bursts[:200]),
    ]
    for curves in curve_pairs:
        reference, sensor = (
            Activity(curve.astype(np.float32), len(curve) / STEPS_PER_SECOND, True)
            for curve in curves
        )
        assert estimate_clock(reference, sensor, IDENTITY).verdict == "undecided"


def test_series_activity_marks_gaps_and_fills_empty_cells(tmp_path):
    times = [index / 10 for index in range(100) if not 40 < index < 70]
    lines = [f"{time},{time if index % 2 else ''}" for index, time in enumerate(times)]
    (tmp_path / "a.csv").write_text("\n".join(["time,speed", *lines]))
    values = read_activity(Recording(str(tmp_path / "a.csv")), "series").values
    assert np.isnan(values[80:140]).all()
    assert values[10:80].mean() > 0
    assert np.isfinite(values[140:]).all()


def test_series_activity_does_not_hold_all_samples(tmp_path):
    samples = np.random.default_rng(0).normal(size=(2_000_000, 3)).astype(np.float32)
    np.save(tmp_path / "a.npy", samples)
    tracemalloc.start()
    activity = read_activity(Recording(str(tmp_path / "a.npy"), 1000), "series")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert activity.seconds == pytest.approx(2000)
    assert peak_bytes < samples.nbytes / 2


@pytest.mark.parametrize("bit_count", [8, 16])
def test_sync_aligns_table_and_audio_with_video(tmp_path, cli, bit_count):
    write_camera(tmp_path / "v.mkv", 0, 100, bit_count)
    write_table(tmp_path / "t.csv", 0, Clock(-7.3), 100)
    write_audio(tmp_path / "s.wav", 0, Clock(21), 100)
    path = write_manifest(tmp_path, "cam,imu,mic,label\nv.mkv,t.csv,s.wav\n")
    status, output, errors = cli("sync", path, "--out", tmp_path / "out.csv", "--json")
    assert status == 0, errors
    assert [pair["verdict"] for pair in json.loads(output)["pairs"]] == ["shifted"] * 2
    manifest = read_manifest(str(tmp_path / "out.csv"))
    [clip] = manifest.clips
    assert_clocks_agree(clip.clocks["imu"], Clock(-7.3), 100)
    assert_clocks_agree(clip.clocks["mic"], Clock(21), 100)
    for name, kind in manifest.kinds.items():
        assert read_duration(clip.sources[name].recording, kind) == pytest.approx(100, abs=0.01)


def test_sync_keeps_cells_and_paths_in_another_directory(tables, cli):
    write_table(tables / "short.csv", 0, seconds=5)
    (tables / "words.srt").touch()
    text = (
        "clip_id,acc,gyro,gyro_offset,subtitles,remark\n"
        "007,a.csv,aligned.csv,,words.srt,'=1+1\n"
        "008,a.csv,early.csv,9,,left/right\n"
        "009,a.csv,short.csv,1.5,,\n"
    )
    path = write_manifest(tables, text)
    output_path = tables / "new/out.csv"
    status, output, errors = cli("sync", path, "--out", output_path)
    assert status == 0, errors
    assert "row 2: gyro against acc: aligned" in output
    assert "warning: row 4" in errors
    aligned, shifted, undecided = read_rows(output_path)
    assert ",".join(aligned.values()) == "007,../a.csv,../aligned.csv,0,../words.srt,'=1+1,0"
    assert float(shifted["gyro_offset"]) == pytest.approx(4, abs=TOLERANCE_SECONDS)
    assert shifted["remark"] == "left/right"
    assert (undecided["gyro_offset"], undecided["gyro_drift"]) == ("1.5", "")

    assert cli("sync", output_path, "--out", tables / "new/again.csv")[0] == 0
    assert read_rows(tables / "new/again.csv") == read_rows(output_path)
    assert "--force" in cli("sync", path, "--out", path)[2]
    assert cli("sync", path, "--out", path, "--force")[0] == 0


def test_sync_estimates_once_for_ranges_and_keeps_decimal_commas(tables, cli, decoded_uris):
    text = "label;acc;gyro;start;end\nx;a.csv;late.csv;1,250;3,5\ny;a.csv;late.csv;50;52,5\n"
    status, _, errors = cli("sync", write_manifest(tables, text), "--out", tables / "out.csv")
    assert status == 0
    assert "row 2: gyro is left out" in errors
    assert len(decoded_uris) == 2
    first, second = read_manifest(str(tables / "out.csv")).clips
    assert list(first.sources) == ["acc"]
    assert first.sources["acc"].span.start == 1.25
    assert second.sources["gyro"].span[:2] == pytest.approx((37.5, 40), abs=TOLERANCE_SECONDS)


def test_sync_adds_offset_of_first_sensor(tables, cli):
    path = write_manifest(tables, "acc,gyro,acc_offset,label\na.csv,early.csv,10\n")
    assert cli("sync", path, "--out", tables / "out.csv")[0] == 0
    [clip] = read_manifest(str(tables / "out.csv")).clips
    assert_clocks_agree(clip.clocks["gyro"], Clock(14))


def test_sync_reads_and_writes_s3(tmp_path, cli, bucket):
    write_table(tmp_path / "a.csv", 0)
    write_table(tmp_path / "b.csv", 0, Clock(4))
    write_manifest(tmp_path, "acc,gyro,label\na.csv,b.csv\n")
    upload(tmp_path, f"{bucket}/data")
    assert cli("sync", f"{bucket}/data/m.csv", "--out", f"{bucket}/new/m.csv")[0] == 0
    [clip] = read_manifest(f"{bucket}/new/m.csv").clips
    assert clip.sources["gyro"].recording.uri == f"{bucket}/data/b.csv"
    assert_clocks_agree(clip.clocks["gyro"], Clock(4))


@pytest.mark.parametrize(
    ("name", "message"), [("other.csv", "row 3: gyro (other.csv)"), ("no.csv", "no such file")]
)
def test_sync_writes_nothing_for_unrelated_or_missing_file(tables, cli, name, message):
    path = write_manifest(tables, f"acc,gyro,label\na.csv,aligned.csv\na.csv,{name}\n")
    status, _, errors = cli("sync", path, "--out", tables / "out.csv")
    assert status == 2
    assert message in errors
    assert not (tables / "out.csv").exists()


def test_alignment_corrects_later_column_and_decodes_once(tables, decoded_uris):
    path = write_manifest(
        tables, "acc,gyro,label\na.csv,aligned.csv\na.csv,early.csv\na.csv,other.csv\n"
    )
    for _ in range(2):
        manifest = read_manifest(path, ["gyro", "acc"])
        [problem] = align_manifest(manifest, lambda: str(tables / "cache"))
        aligned, shifted, _ = manifest.clips
        assert aligned.clocks == {}
        assert_clocks_agree(shifted.clocks["gyro"], Clock(4))
        assert shifted.sources["gyro"].span == Span(shifted.clocks["gyro"].offset, None, "seconds")
        assert "gyro in row 3" in manifest.notes[-1]
        assert (problem.row, problem.stops_training) == (4, True)
        assert "sync=false" in problem.message
        assert len(decoded_uris) == 4


def test_alignment_moves_shared_ranges_of_each_split_once(tables):
    text = (
        "label,split_0,split_1,acc,gyro,start,end,gyro_offset,gyro_start,gyro_end\n"
        "x,train,train,a.csv,late.csv,1,3,2,,\n"
        "y,train,train,a.csv,late.csv,50,52,2,,\n"
        "y,train,train,a.csv,other.csv,60,62,,70,72\n"
    )
    for manifest in read_manifests(write_manifest(tables, text)):
        assert align_manifest(manifest, lambda: None) == []
        outside, moved, own_range = manifest.clips
        assert list(outside.sources) == ["acc"]
        assert moved.sources["gyro"].span[:2] == pytest.approx((37.5, 39.5), abs=TOLERANCE_SECONDS)
        assert own_range.sources["gyro"].span == Span(70, 72, "seconds")
        assert "left out of row 2" in manifest.notes[-1]


def test_alignment_keeps_stated_clock_within_a_quarter_second(tables):
    manifest = read_manifest(
        write_manifest(tables, "acc,gyro,gyro_offset,label\na.csv,early.csv,4.2\n")
    )
    notes = list(manifest.notes)
    assert align_manifest(manifest, lambda: None) == []
    assert (manifest.clips[0].clocks, manifest.notes) == ({"gyro": Clock(4.2)}, notes)


def test_alignment_opens_few_short_clips_and_no_labelled_file(tables, decoded_uris):
    lines = ["label,acc,gyro", "x,a.csv,other.csv", ",missing.csv,a.csv"]
    for index in range(30):
        write_table(tables / f"a{index}.csv", index, seconds=2)
        write_table(tables / f"b{index}.csv", index, seconds=2)
        lines.append(f",a{index}.csv,b{index}.csv")
    assert (
        align_manifest(read_manifest(write_manifest(tables, "\n".join(lines))), lambda: None) == []
    )
    assert len(decoded_uris) == 8


@pytest.mark.parametrize(("related_count", "problem_count"), [(0, 0), (3, 1)])
def test_sensor_without_vectors_is_unrelated_only_beside_related_pairs(
    tables, related_count, problem_count
):
    lines = ["imu,can,label"]
    for index, scene in enumerate([1] + [0] * related_count):
        write_table(tables / f"can{index}.csv", scene, header="time,speed,brake,steering")
        lines.append(f"a.csv,can{index}.csv")
    manifest = read_manifest(write_manifest(tables, "\n".join(lines)))
    assert len(align_manifest(manifest, lambda: None)) == problem_count
    assert ("could not be checked" in manifest.notes[-1]) == (not problem_count)


@pytest.mark.parametrize(("table_scenes", "problem_count"), [((4, 5, 6), 0), ((1, 2, 0), 3)])
def test_camera_that_never_correlates_is_unrelated_only_if_rows_are_swapped(
    tmp_path, table_scenes, problem_count
):
    lines = ["cam,imu,label"]
    for index, scene in enumerate(table_scenes):
        write_camera(tmp_path / f"{index}.mkv", index, 150, 8)
        write_table(tmp_path / f"{index}.csv", scene, seconds=150)
        lines.append(f"{index}.mkv,{index}.csv")
    manifest = read_manifest(write_manifest(tmp_path, "\n".join(lines)))
    assert len(align_manifest(manifest, lambda: None)) == problem_count


def test_alignment_finds_offset_and_drift_on_hapt(real_data, tmp_path):
    hapt = real_data / "hapt"
    clock = Clock(-37.3, 0.001)
    rows = np.loadtxt(hapt / "gyro/exp01.csv", delimiter=",", skiprows=1)
    rows[:, 0] = clock.to_sensor_time(rows[:, 0])
    rows = rows[rows[:, 0] >= 0]
    np.savetxt(tmp_path / "gyro.csv", rows, "%.4f", ",", header="time,x,y,z", comments="")
    gyro_paths = ["gyro.csv", hapt / "gyro/exp01.csv", hapt / "gyro/exp02.csv"]
    lines = ["acc,gyro,label", *(f"{hapt}/acc/exp01.csv,{path}" for path in gyro_paths)]
    manifest = read_manifest(write_manifest(tmp_path, "\n".join(lines)))
    assert [problem.row for problem in align_manifest(manifest, lambda: None)] == [4]
    assert_clocks_agree(manifest.clips[0].clocks["gyro"], clock, 400)
    assert manifest.clips[1].clocks == {}
