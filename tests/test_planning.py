"""What happens before a cluster starts, and how work is sized and keyed."""

import math
import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cm2ray import UserError, s3, storage
from cm2ray.config import load_settings
from cm2ray.pipeline.clip_storing import StoreResult
from cm2ray.pipeline.graph import list_steps
from cm2ray.pipeline.run import METHODS, plan_report
from cm2ray.pipeline.runtimes import build_runtime_settings
from cm2ray.pipeline.steps.store import StoreStep
from cm2ray.runtime.hardware import plan_hardware
from cm2ray.runtime.in_process import InProcessRuntime


@pytest.fixture
def data_directory(demo_manifest, tmp_path, monkeypatch):
    """A copy of the demo's clips. Starting the runtime fails the test."""
    monkeypatch.setattr(InProcessRuntime, "start", lambda self: pytest.fail("the runtime started"))
    return shutil.copytree(demo_manifest.parent, tmp_path / "data")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("modalities=[rgb,thermal]", "modalities: .* has no column for 'thermal'"),
        ("manifest=nowhere.csv", "nowhere.csv: no such file"),
        ("encoder.weights=nowhere.pth", "nowhere.pth is neither a file"),
        ("loss.omega.rbg=1", "loss.omega: 'rbg' is not in this data set. Did you mean 'rgb'"),
        ("output=/tmp/ray/runtime_resources/working_dir_files/x/runs", "deleted after the job"),
        ("sensors.rbg.epochs=1", "sensors: 'rbg' is not in this data set. Did you mean 'rgb'"),
        ("encoder.start_from=depth", "start_from: 'depth' is not"),
        ("seed=0", "row 3: ir: .*train_moving_right_0.mkv: there is no such file"),
    ],
)
def test_invalid_input_is_rejected_before_anything_is_written(
    cli, data_directory, tmp_path, argument, message
):
    if "row 3" in message:
        (data_directory / "ir/train_moving_right_0.mkv").unlink()
    status, _, error = cli(
        "continual",
        "demo",
        f"manifest={data_directory}/manifest.csv",
        f"output={tmp_path}/out",
        argument,
    )
    assert status == 2
    assert re.search(message, error)
    assert len(error.splitlines()) <= 3
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("suffix", ["", "/model/notes.txt"])
def test_output_with_unrelated_files_is_rejected_and_unchanged(
    cli, data_directory, directory, suffix
):
    storage.write_bytes(f"{directory}/out/model/notes.txt", b"mine")
    status, _, error = cli("continual", f"output={directory}/out{suffix}")
    assert status == 2
    assert error.startswith("error: output: ")
    assert [name for name, _ in storage.list_files(f"{directory}/out")] == ["model/notes.txt"]


def test_error_names_the_uri_but_not_the_secret_when_s3_credentials_are_wrong(
    cli, data_directory, bucket, monkeypatch
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    monkeypatch.setattr(s3, "get_client", s3.get_client.__wrapped__)
    status, _, error = cli("continual", f"output={bucket}/out")
    assert status == 2
    assert f"{bucket}/out" in error and "wrong-secret" not in error


def create_context(data_directory, overrides):
    paths = {"manifest": data_directory / "manifest.csv", "output": data_directory.parent / "out"}
    [context] = METHODS["cm2net"].prepare_run(load_settings("demo", paths | overrides))
    return context


def plan_steps(data_directory, **overrides):
    context = create_context(data_directory, overrides)
    with context.workspace.open():
        return list_steps([plan_report(context)])


def list_changed_sensors(before, after, kind="stage"):
    """The sensor of each step of this ``kind`` whose key is in ``after`` but not in ``before``."""
    old_keys = {step.key for step in before}
    new_steps = [step for step in after if step.kind == kind and step.key not in old_keys]
    return [re.match(r"\w+ (\w+)", step.title)[1] for step in new_steps]


@pytest.mark.parametrize(
    ("overrides", "expected_sensors"),
    [
        ({"workers": 4, "zero": 3, "activation_checkpointing": True}, []),
        ({"loss.epsilon": 0.1}, ["ir", "depth"]),
        ({"loss.omega.ir": 0.9}, ["depth"]),
        ({"loss.transfer": 2, "report.mistakes": 0, "ablate.seeds": 2}, []),
        ({"sensors.depth.epochs": 3}, ["depth"]),
        ({"sensors.ir.encoder.type": "x3d"}, ["ir", "depth"]),
        ({"encoder.start_from": "ir"}, ["depth"]),
        ({"train.balanced": True}, ["rgb", "ir", "depth"]),
        ({"store_prompts": False}, ["ir", "depth"]),
        ({"loss.lambda": 0.1}, ["rgb", "ir", "depth"]),
        ({"train.group_size": 8}, ["rgb", "ir", "depth"]),
        ({"encoder.tuning": "frozen"}, ["rgb", "ir", "depth"]),
        ({"encoder.motion_readout": False}, ["rgb", "ir", "depth"]),
        ({"text.prefix": "A clip of"}, ["rgb", "ir", "depth"]),
    ],
)
def test_setting_retrains_only_the_stages_that_use_it(data_directory, overrides, expected_sensors):
    before = plan_steps(data_directory)
    after = plan_steps(data_directory, **overrides)
    assert list_changed_sensors(before, after) == expected_sensors
    assert list_changed_sensors(before, after, "store") == []


def test_changed_source_or_label_invalidates_only_its_dependents(data_directory):
    before = plan_steps(data_directory)
    os.utime(data_directory / "ir/train_moving_up_3.mkv", (0, 0))
    after = plan_steps(data_directory)
    assert list_changed_sensors(before, after) == ["ir", "depth"]
    assert list_changed_sensors(before, after, "store") == ["ir"]

    manifest = data_directory / "manifest.csv"
    manifest.write_text(manifest.read_text().replace("_0,moving_up,train", "_0,moving_down,train"))
    relabelled = plan_steps(data_directory)
    assert list_changed_sensors(after, relabelled) == ["rgb", "ir", "depth"]
    assert list_changed_sensors(after, relabelled, "store") == []


def test_keys_depend_on_the_clips_that_were_excluded(data_directory, monkeypatch):
    def plan_with_unreadable_ir(clip_count):
        def compute_result(step, results):
            refs = list(step.context.dataset.refs["ir"].values())
            failed_refs = refs[:clip_count] if step.sensor == "ir" else []
            errors = {ref.key: "Permission denied" for ref in failed_refs}
            return StoreResult(errors=errors, seconds={}, idle_states={}, warnings={})

        monkeypatch.setattr(StoreStep, "compute_result", compute_result)
        return plan_steps(data_directory, unreadable="exclude")

    monkeypatch.setattr(InProcessRuntime, "start", lambda self: "")
    incomplete = plan_with_unreadable_ir(1)
    complete = plan_with_unreadable_ir(0)
    assert list_changed_sensors(incomplete, complete) == ["ir", "depth"]
    assert list_changed_sensors(incomplete, complete, "scores") == ["ir", "depth"]
    assert list_changed_sensors(complete, plan_steps(data_directory)) == []


def test_sensor_without_files_is_rejected_when_unreadable_clips_are_excluded(data_directory):
    shutil.rmtree(data_directory / "depth")
    with pytest.raises(UserError, match="at least 2 labelled clips with a readable depth"):
        plan_steps(data_directory, unreadable="exclude")


def test_sensor_cannot_start_from_itself(data_directory):
    with pytest.raises(UserError, match="ir does not come before it"):
        plan_steps(data_directory, **{"sensors.ir.encoder.start_from": "ir"})


def test_ablation_hides_no_label_that_a_teacher_has_learned(data_directory):
    study = METHODS["cm2net"].plan_ablation(create_context(data_directory, {}), "test")
    sensors = {run.variant: scoring_step.branch for run, scoring_step in study.variants}
    student = sensors["2 a class, taught"].supervision
    assert Counter(bool(clip.label) for clip in student.train_clips) == {True: 12, False: 60}
    assert not any(clip.label for clip in student.val_clips)
    assert student.teachers
    for teacher in student.teachers:
        labelled_rows = {clip.row for clip in teacher.supervision.train_clips if clip.label}
        assert len(labelled_rows) == 72
        assert labelled_rows.isdisjoint(clip.row for clip in student.train_clips)


@given(
    node_cpus=st.lists(st.integers(1, 96), min_size=1, max_size=5),
    gpu_count=st.integers(0, 8),
    workers=st.none() | st.integers(1, 16),
)
def test_workers_fit_the_cluster_and_two_cpu_jobs_never_share_a_node(node_cpus, gpu_count, workers):
    settings = build_runtime_settings(load_settings("demo", {"workers": workers}))
    hardware = plan_hardware(node_cpus, gpu_count, settings)
    worker_count = hardware.worker_count
    cpus = hardware.cpus_per_worker
    assert worker_count == (workers or gpu_count or len(node_cpus))
    assert hardware.uses_gpu == (gpu_count > 0)
    workers_per_node = math.ceil(worker_count / len(node_cpus))
    assert cpus <= 1 if gpu_count else workers_per_node * cpus > min(node_cpus) / 2
    assert cpus < 1 or cpus == int(cpus)
    assert sum(int(node / cpus + 1e-9) for node in node_cpus) >= worker_count


def test_order_of_side_statistics_does_not_depend_on_paths(tmp_path):
    def get_row_order(directory):
        directory.mkdir()
        rows = [f"{'ab'[n % 2]},train,{n}.mp4,{n}.npy" for n in range(12)]
        (directory / "m.csv").write_text("\n".join(["label,split,rgb,imu", *rows]))
        for name in (f"{n}.{suffix}" for n in range(12) for suffix in ("mp4", "npy")):
            (directory / name).write_text(name)
        paths = {"manifest": directory / "m.csv", "output": directory / "out"}
        settings = load_settings("cm3t-laptop", paths | {"modalities": ["rgb", "imu"]})
        [context] = METHODS["cm3t"].prepare_run(settings)
        rows_by_ref = {ref: row for row, ref in context.dataset.refs["imu"].items()}
        return [rows_by_ref[ref] for ref in context.dataset.distinct_refs["imu"]]

    assert get_row_order(tmp_path / "first") == get_row_order(tmp_path / "second")


@pytest.mark.cluster
def test_second_run_logs_after_a_library_was_imported_in_the_first(tmp_path):
    code = f"""
from cm2ray.runtime.log import log_to_directory
for _ in range(2):
    with log_to_directory({str(tmp_path)!r}):
        import transformers
        transformers.logging.get_logger("transformers").warning("logged")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "logged" in max(tmp_path.iterdir()).read_text()
