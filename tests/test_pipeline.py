"""Complete CM²-Net runs: most in this process, and two on the embedded cluster."""

import csv
import json
import re
import shutil
from types import SimpleNamespace

import driveact_tree
import numpy as np
import pytest
from support import SMALL_RUN, get_executed_steps, require_program, run_cli, run_job

from cm2ray import Recognizer
from cm2ray.data import demo
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.inference.clip_scoring import ClipScorer
from cm2ray.inference.progress import ScoringProgress
from cm2ray.model.serialization import read_metadata

FINAL_STEPS = ["calibrate and measure", "write the report"]


def read_json(path):
    return json.loads(path.read_text())


def write_new_clip(path, label):
    frames = demo.render_clip(label, np.random.default_rng(9))["rgb"]
    demo.write_video(str(path), frames, 12, "libx264", "yuv420p")


def compute_scores(model_directory, manifest, modality):
    clips = read_manifest(str(manifest)).clips
    model = Recognizer.load(model_directory).model
    return ClipScorer(model, clips, ScoringProgress(clips, [modality])).compute_scores().combined


def evaluate_model(model_directory, manifest, *options):
    result = run_cli("evaluate", model_directory, manifest, "--json", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def get_training_steps(result):
    return [title for title in get_executed_steps(result) if "train" in title]


def get_stored_clip_mtimes(output_directory):
    paths = (output_directory / "cache/clips").rglob("*.0")
    return {path: path.stat().st_mtime_ns for path in paths}


def prepare_run(root, demo_manifest, tiny_clip):
    """Copy the demo's clips. One training clip gets no depth, and one test clip no RGB."""
    manifest = shutil.copytree(demo_manifest.parent, root / "data") / "manifest.csv"
    text = manifest.read_text().replace("depth/train_moving_up_0.mkv", "")
    manifest.write_text(text.replace("rgb/test_moving_up_0.mp4", ""))
    arguments = (
        "demo",
        f"manifest={manifest}",
        f"output={root / 'out'}",
        f"text.weights={tiny_clip}",
        "modalities=[rgb,depth]",
        *SMALL_RUN,
    )
    return SimpleNamespace(manifest=manifest, output_directory=root / "out", arguments=arguments)


@pytest.fixture(scope="module")
def run(tmp_path_factory, demo_manifest, tiny_clip):
    """RGB alone, and then RGB and depth in the same output. Both models are copied."""
    root = tmp_path_factory.mktemp("run")
    run = prepare_run(root, demo_manifest, tiny_clip)
    model_directory = run.output_directory / "model"
    rgb_result = run_cli("continual", *run.arguments, "modalities=[rgb]")
    assert "train rgb" in get_executed_steps(rgb_result)
    run.rgb_model = shutil.copytree(model_directory, root / "rgb-model")
    run.result = run_cli("continual", *run.arguments)
    assert "train depth, prompted by rgb" in get_executed_steps(run.result)
    run.metrics = read_json(run.output_directory / "metrics.json")
    run.model = shutil.copytree(model_directory, root / "rgb-depth-model")
    return run


@pytest.fixture(scope="module")
def ray_run(tmp_path_factory, demo_manifest, tiny_clip):
    """RGB and depth through ``jobs/continual.py`` on Ray, with a trace of the network calls."""
    root = tmp_path_factory.mktemp("ray-run")
    run = prepare_run(root, demo_manifest, tiny_clip)
    run.trace = root / "trace"
    calls = "trace=connect,sendto,sendmsg,sendmmsg,bind"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", run.trace]
    prefix = strace if shutil.which("strace") else ()
    run.result = run_job("continual", *run.arguments, prefix=prefix)
    assert get_training_steps(run.result) == ["train rgb", "train depth, prompted by rgb"]
    run.metrics = read_json(run.output_directory / "metrics.json")
    run.model = run.output_directory / "model"
    return run


@pytest.fixture(params=["run", pytest.param("ray_run", marks=pytest.mark.cluster)])
def finished_run(request):
    """The same recipe, once on each runtime."""
    return request.getfixturevalue(request.param)


def test_run_learns_and_counts_each_clip_once(finished_run):
    metrics = finished_run.metrics
    clip_counts = {
        split: {sensors: entry["clips"] for sensors, entry in entries.items()}
        for split, entries in metrics.items()
    }
    assert clip_counts == {
        "train": {"rgb": 144, "depth": 143, "rgb+depth": 144},
        "val": {"rgb": 12, "depth": 12, "rgb+depth": 12},
        "test": {"rgb": 11, "depth": 12, "rgb+depth": 12},
    }
    # Chance is 17%, and 33% for a model that ignores the order of frames.
    assert min(entry["top1"] for entry in metrics["test"].values()) > 60
    match = re.search(r"train depth.*kept.*val ([\d.]+)%", finished_run.result.stdout)
    assert metrics["val"]["depth"]["top1"] == pytest.approx(float(match[1]), abs=0.06)


def test_evaluate_reproduces_the_metrics_of_the_run(finished_run):
    for split, expected in finished_run.metrics.items():
        actual = evaluate_model(finished_run.model, finished_run.manifest, "--split", split)
        assert actual == expected


@pytest.mark.cluster
def test_library_output_goes_to_the_log_and_not_to_the_console(ray_run):
    assert ray_run.result.stderr == ""
    assert "INFO" not in ray_run.result.stdout
    assert "predict" in ray_run.result.stdout.splitlines()[-1]
    assert "epoch 2, loss" in min((ray_run.output_directory / "logs").iterdir()).read_text()


@pytest.mark.cluster
def test_embedded_cluster_connects_only_to_loopback(ray_run):
    require_program(shutil.which("strace"), "strace")
    pattern = re.compile(r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"')
    lines = [line for line in ray_run.trace.read_text().splitlines() if "bind(" not in line]
    endpoints = {match.groups() for line in lines if (match := pattern.search(line))}
    assert len(endpoints) > 3
    addresses = {address.removeprefix("::ffff:") for _, address in endpoints}
    assert addresses <= {"127.0.0.1", "::1"}, endpoints


@pytest.mark.cluster
def test_rerun_starts_no_cluster_when_only_runtime_settings_change(ray_run):
    expected = read_metadata(str(ray_run.model))
    result = run_job("continual", *ray_run.arguments, "workers=2", "zero=3")
    assert get_executed_steps(result) == []
    assert "Ray:" not in result.stdout
    assert read_metadata(str(ray_run.model)) == expected


def test_later_stage_leaves_earlier_scores_bit_identical(run):
    assert "train rgb" not in get_executed_steps(run.result)
    before = compute_scores(run.rgb_model, run.manifest, "rgb")
    after = compute_scores(run.model, run.manifest, "rgb")
    assert before.tobytes() == after.tobytes()


@pytest.mark.parametrize("sensor", ["rgb", "depth"])
def test_predict_matches_batch_scoring(run, sensor):
    clips = read_manifest(str(run.manifest)).clips[-4:]
    batch_scores = compute_scores(run.model, run.manifest, sensor)[-4:]
    recognizer = Recognizer.load(run.model)
    for clip, expected in zip(clips, batch_scores, strict=True):
        scores = recognizer.predict(**{sensor: clip.sources[sensor].recording.uri}).scores
        actual = [scores[label] for label in recognizer.classes]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_run_writes_a_report_and_a_prediction_for_each_clip(run):
    page = (run.output_directory / "report.html").read_text()
    assert "rgb predicts as before" in page
    assert "are bit-identical" in page
    with (run.output_directory / "predictions.csv").open(encoding="utf-8-sig") as file:
        test_rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    for sensors, expected in run.metrics["test"].items():
        is_correct = [row["correct"] == "True" for row in test_rows if row["sensors"] == sensors]
        assert len(is_correct) == expected["clips"]
        assert round(100 * np.mean(is_correct), 2) == expected["top1"]


def write_sparsely_labelled_manifest(source):
    """Outside test, only the first 6 rows keep their labels. Rows 0 and 20 lose their RGB."""
    with source.open() as file:
        rows = list(csv.DictReader(file))
    for index, row in enumerate(rows):
        if row["split"] != "test" and index >= 6:
            row["label"] = ""
        if index in (0, 20):
            row["rgb"] = ""
    manifest = source.with_name("unlabelled.csv")
    with manifest.open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return manifest


@pytest.mark.cluster
@pytest.mark.slow
def test_x3d_on_two_workers_is_distilled_from_a_base_with_few_labels(run, tmp_path):
    manifest = write_sparsely_labelled_manifest(run.manifest)
    base = run.rgb_model
    model = tmp_path / "model"
    base_files = {path.name: path.read_bytes() for path in base.iterdir()}
    result = run_job(
        "continual",
        "demo",
        *(f"base={base}", f"manifest={manifest}", f"output={tmp_path}", "modalities=[ir]"),
        *("encoder.type=x3d", "clip.frames=4", "epochs=8", "train.lr=3e-3", "workers=2", "zero=1"),
        "text.weights=nowhere",
    )
    assert get_training_steps(result) == ["train ir, prompted by rgb"]
    assert "137 unlabelled clips learn from the earlier sensors; 1 unlabelled" in result.stdout
    assert {path.name: path.read_bytes() for path in base.iterdir()} == base_files

    base_metadata = read_metadata(str(base))
    metadata = read_metadata(str(model))
    assert metadata.sensors[0] == base_metadata.sensors[0]
    assert metadata.temperatures == base_metadata.temperatures
    assert [entry["modalities"] for entry in metadata.lineage] == [["rgb"], ["ir"]]
    teacher_scores = compute_scores(model, manifest, "rgb")
    assert teacher_scores.tobytes() == compute_scores(base, manifest, "rgb").tobytes()

    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["test"]["ir"]["top1"] > 50
    for split in ("val", "test"):
        assert evaluate_model(model, manifest, "--split", split) == metrics[split]

    # The saved model, BatchNorm's statistics included, reproduces the validation loss.
    [record] = map(read_json, tmp_path.glob("cache/stage/*/done.json"))
    assert record["measure"] == "val agreement"
    val_rows = slice(144, 156)
    targets = teacher_scores[val_rows].argmax(1)
    student_scores = compute_scores(model, manifest, "ir")[val_rows]
    loss = np.mean(np.log(np.exp(student_scores).sum(1)) - student_scores[np.arange(12), targets])
    assert record["best"]["val_loss"] == pytest.approx(loss, abs=1e-5)
    assert record["best"]["val_score"] == pytest.approx(metrics["val"]["ir"]["agreement"], abs=0.01)


def test_ablate_trains_each_distinct_variant_once(run, tmp_path):
    result = run_cli(
        "ablate",
        *run.arguments,
        *(f"base={run.rgb_model}", f"output={tmp_path}", "modalities=[ir]"),
        *("epochs=2", "ablate.seeds=2", "ablate.labels=[0]"),
    )
    trained_variants = [title.partition("train ir, ")[2] for title in get_training_steps(result)]
    # The first seed's "prompts from rgb" is the recipe's own stage, and has that stage's title.
    first_seed = ["prompted by rgb", "random weights", "the rgb encoder", "0 a class, taught"]
    second_seed = ["random weights", "the rgb encoder", "prompts from rgb", "0 a class, taught"]
    assert trained_variants == first_seed + second_seed
    tables = read_json(tmp_path / "ablation.json")["tables"]
    top1 = {row["variant"]: row["top1"] for table in tables.values() for row in table}
    assert top1["no prompts"] == top1["random weights"] == top1["all, alone"]
    first_seed_top1 = read_json(tmp_path / "metrics.json")["test"]["ir"]["top1"]
    assert top1["prompts from rgb"]["runs"][0] == first_seed_top1
    assert "ir, no prompts" in (tmp_path / "report.html").read_text()


def test_rerun_executes_only_the_steps_that_a_change_affects(run):
    model_directory = run.output_directory / "model"
    result = run_cli("continual", *run.arguments, "loss.epsilon=0.1")
    expected = ["train depth, prompted by rgb", "score depth", *FINAL_STEPS]
    assert get_executed_steps(result) == expected
    file_names = {file.name for file in read_metadata(str(model_directory)).files}
    assert {path.name for path in model_directory.iterdir()} == file_names | {"model.json"}

    mtimes_before = get_stored_clip_mtimes(run.output_directory)
    write_new_clip(run.manifest.parent / "rgb/test_moving_right_0.mp4", "moving_left")
    result = run_cli("continual", *run.arguments)
    # The probe's few clips may or may not include the changed one.
    titles = [title for title in get_executed_steps(result) if "note" not in title]
    assert titles == ["store rgb", "score rgb", *FINAL_STEPS]
    mtimes_after = get_stored_clip_mtimes(run.output_directory)
    assert len(mtimes_after.items() - mtimes_before.items()) == 1
    metrics = read_json(run.output_directory / "metrics.json")
    assert metrics["test"]["rgb"] != run.metrics["test"]["rgb"]


def test_unreadable_clip_stops_the_run_unless_it_is_excluded(run):
    manifest = run.manifest.with_name("with-a-bad-clip.csv")
    manifest.with_name("bad.mp4").write_text("not a video")
    write_new_clip(manifest.with_name("new.mp4"), "moving_up")
    rows = "bad,moving_up,test,bad.mp4,,\nnew,moving_up,test,new.mp4,,\n"
    manifest.write_text(run.manifest.read_text() + rows)
    arguments = "continual", *run.arguments, f"manifest={manifest}", "modalities=[rgb]"
    stored_count = len(get_stored_clip_mtimes(run.output_directory))

    result = run_cli(*arguments, "seed=1")
    assert result.returncode == 2
    assert re.search(r"row 170: rgb: .*bad.mp4: it cannot be decoded", result.stderr)
    assert "Traceback" not in result.stderr
    assert "] train" not in result.stdout
    assert len(get_stored_clip_mtimes(run.output_directory)) == stored_count + 1

    assert "train rgb" not in get_executed_steps(run_cli(*arguments, "unreadable=exclude"))
    metrics = read_json(run.output_directory / "metrics.json")["test"]
    assert (metrics["rgb"]["clips"], metrics["rgb"]["excluded"]) == (12, 1)
    exclusions = read_json(run.output_directory / "excluded.json")
    assert [exclusion["clip_id"] for exclusion in exclusions] == ["bad"]
    model_directory = run.output_directory / "model"
    assert run_cli("evaluate", model_directory, manifest).returncode == 2
    assert evaluate_model(model_directory, manifest, "--exclude-unreadable") == metrics


def test_three_driveact_splits_share_one_store_step(tmp_path, tiny_clip):
    manifest = tmp_path / "m.csv"
    output_directory = tmp_path / "out"
    driveact_tree.write_tree(tmp_path / "download")
    assert run_cli("import", "driveact", tmp_path / "download", "--out", manifest).returncode == 0
    result = run_cli(
        "continual",
        "driveact-fast",
        *(f"manifest={manifest}", f"output={output_directory}", "modalities=[depth]"),
        *(f"encoder.weights={tiny_clip}", f"text.weights={tiny_clip}"),
        *("clip.size=32", "epochs=3", "train.lr=1e-3"),
    )
    titles = get_executed_steps(result)
    assert sum("store depth" in title for title in titles) == 1
    assert sum("train depth" in title for title in titles) == 3
    split_metrics = [
        read_json(output_directory / f"split_{index}/metrics.json")["test"] for index in range(3)
    ]
    expected_top1 = np.mean([metrics["depth"]["top1"] for metrics in split_metrics])
    mean_metrics = read_json(output_directory / "metrics.json")["test"]["depth"]
    assert mean_metrics["top1"] == pytest.approx(expected_top1, abs=0.01)
    assert mean_metrics["clips"] == 36
    assert 'href="split_2/report.html"' in (output_directory / "report.html").read_text()
    assert evaluate_model(output_directory / "split_2/model", manifest) == split_metrics[2]
