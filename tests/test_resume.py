"""A run's record, `cm2ray resume`, and the notice of changed data."""

import csv
import json
import os
import shutil
import subprocess
from contextlib import chdir, suppress
from importlib.metadata import version
from types import SimpleNamespace

import psutil
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import yaml
from nodes import local_head
from support import ROOT, get_executed_steps, run_cli, upload, wait_until

import cm2ray
from cm2ray import storage
from cm2ray.pipeline.lock import Lock
from cm2ray.pipeline.steps.model import ModelStep
from cm2ray.runtime.in_process import InProcessRuntime
from cm2ray.signals.fingerprints import fingerprint_recordings

# Its paths are relative to the directory `project`.
ARGUMENTS = (
    *("demo", "manifest=data/clips.csv", "text.weights=clip", "modalities=[rgb]"),
    *("epochs=1", "clip.frames=2", "encoder.depth=1", "report.mistakes=0"),
)
LAST_STEPS = ["calibrate and measure", "write the report"]
NOT_COMPARABLE = "the metrics are not comparable"


def write_rows(rows, path="data/clips.csv"):
    with open(path, "w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def read_model(output):
    files = storage.list_files(f"{output}/model")
    return {name: storage.read_bytes(f"{output}/model/{name}") for name, _ in files}


def run_until_interrupted(*arguments, owner=ModelStep, method="compute_result"):
    """By default, Ctrl-C arrives after the training and before the model is built."""

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, interrupt)
        result = run_cli(*arguments)
    assert result.returncode == 130, result.stderr


def require_error(result, *fragments):
    assert result.returncode == 2
    for fragment in fragments:
        assert fragment in result.stderr


@pytest.fixture(scope="module")
def original(tmp_path_factory, demo_manifest, tiny_clip):
    """A project with a finished run in `finished` and an interrupted one in `stopped`."""
    root = tmp_path_factory.mktemp("original")
    project = tmp_path_factory.mktemp("project")
    shutil.copytree(demo_manifest.parent, project / "data")
    shutil.copytree(tiny_clip, project / "clip")
    all_rows = list(csv.DictReader(demo_manifest.open()))
    rows = [
        {name: row[name] for name in ("label", "split", "rgb", "ir")}
        for index, row in enumerate(all_rows)
        if index < 12 or row["split"] != "train"
    ]
    with chdir(project):
        write_rows(rows)
        get_executed_steps(run_cli("continual", *ARGUMENTS, "output=finished"))
        run_until_interrupted("continual", *ARGUMENTS, "output=stopped")
    for name in ("finished", "stopped"):
        shutil.copytree(project / name, root / name)
    return SimpleNamespace(
        project=project, rows=rows, root=root, model=read_model(root / "finished")
    )


@pytest.fixture
def project(original, monkeypatch):
    """The working directory, with its manifest and both runs restored."""
    monkeypatch.chdir(original.project)
    write_rows(original.rows)
    for name in ("finished", "stopped"):
        shutil.rmtree(name, ignore_errors=True)
        shutil.copytree(original.root / name, name)
    return original.project


def test_record_is_complete_before_the_runtime_starts(project, directory, monkeypatch):
    output = f"{directory}/out"
    job_config = {"metadata": {"job_submission_id": "raysubmit_7"}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(job_config))
    monkeypatch.setenv("WANDB_API_KEY", "private-key")
    files = {}

    def read_files_and_fail(runtime):
        for name, _ in storage.list_files(output):
            files[name] = storage.read_bytes(f"{output}/{name}")
        raise cm2ray.UserError("no GPU")

    monkeypatch.setattr(InProcessRuntime, "start", read_files_and_fail)
    require_error(run_cli("continual", *ARGUMENTS, f"output={output}"), "no GPU")
    record = json.loads(files["run.json"])
    [attempt] = record["attempts"]
    assert (record["command"], record["data"]["manifest"]) == (
        "continual",
        f"{project}/data/clips.csv",
    )
    assert (attempt["state"], attempt["ray_job_id"]) == ("running", "raysubmit_7")
    assert attempt["versions"]["torch"] == version("torch")
    assert attempt["driver"]["cpus"] == len(os.sched_getaffinity(0))
    if (ROOT / ".git").exists():
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)
        assert attempt["commit"].removesuffix("-dirty") == commit.strip()
    assert yaml.safe_load(files["settings.yaml"])["clip"]["frames"] == 2
    assert files[record["data"]["manifest_copy"]] == (project / "data/clips.csv").read_bytes()
    rows = pq.read_table(pyarrow.BufferReader(files[f"{record['data']['directory']}/rows.parquet"]))
    fingerprints = {
        f"{project}/data/{row['rgb_file']}": row["rgb_fingerprint"] for row in rows.to_pylist()
    }
    assert len(fingerprints) == 36
    assert fingerprints == fingerprint_recordings(fingerprints)
    assert not any(b"private-key" in content for content in files.values())
    [attempt] = storage.read_json(f"{output}/run.json")["attempts"]
    assert (attempt["state"], attempt["error"]) == ("failed", "no GPU")


def test_parquet_directory_is_copied_with_its_partitions(project, tmp_path):
    pq.write_to_dataset(pyarrow.csv.read_csv("data/clips.csv"), "data/parts", ["split"])
    arguments = "continual", *ARGUMENTS, "manifest=data/parts", f"output={tmp_path}"
    run_until_interrupted(*arguments, owner=InProcessRuntime, method="start")
    [copy] = tmp_path.glob("manifests/*/manifest")
    assert pq.read_table(copy).equals(pq.read_table("data/parts"))


def test_moved_run_resumes_from_another_directory_without_training(project, original, tmp_path):
    shutil.move("stopped", tmp_path / "moved")
    with chdir(tmp_path):
        result = run_cli("resume", "moved", "workers=3")
    assert get_executed_steps(result) == LAST_STEPS
    assert read_model(tmp_path / "moved") == original.model
    assert not (project / "stopped").exists()
    record = json.loads((tmp_path / "moved/result.json").read_text())
    assert [attempt["state"] for attempt in record["attempts"]] == ["stopped", "finished"]
    assert record["settings"]["workers"] == 3


def test_run_on_s3_resumes_through_the_python_api(project, original, bucket):
    upload(project / "stopped", f"{bucket}/copy")
    metrics = cm2ray.resume(f"{bucket}/copy")
    assert metrics == storage.read_json("finished/metrics.json")
    assert read_model(f"{bucket}/copy") == original.model


@pytest.mark.parametrize("has_record", [True, False])
def test_resuming_a_finished_run_changes_no_file(project, has_record):
    if not has_record:
        os.remove("finished/run.json")
    files = dict(storage.list_files("finished"))
    assert cm2ray.resume("finished") == storage.read_json("finished/metrics.json")
    assert dict(storage.list_files("finished")) == files


def test_resume_names_why_it_cannot_continue(project, original):
    record = (project / "stopped/run.json").read_bytes()
    require_error(run_cli("resume", "data"), "not the output directory of a cm2ray run")
    require_error(run_cli("resume", "stopped", "epochs=2"), "epochs cannot change")
    require_error(run_cli("resume", "stopped", "workers=0"), "workers is '0'")
    with Lock({"output": f"{project}/stopped"}):
        require_error(run_cli("resume", "stopped"), f"process {os.getpid()}")
    write_rows(original.rows[:-1])
    require_error(run_cli("resume", "stopped"), "clips.csv has changed", "/manifest.csv")
    os.remove("data/clips.csv")
    require_error(run_cli("resume", "stopped"), "clips.csv does not exist")
    assert (project / "stopped/run.json").read_bytes() == record
    (project / "stopped/run.json").write_bytes(record[:50])
    require_error(run_cli("resume", "stopped"), "run.json is corrupt")
    os.remove("stopped/run.json")
    require_error(run_cli("resume", "stopped"), "Run the original command again")


def test_resume_rejects_a_changed_recording(project, original, tmp_path):
    moved_data = shutil.copytree("data", tmp_path / "data")
    name = original.rows[0]["rgb"]
    with (moved_data / name).open("ab") as file:
        file.write(b"\0")
    result = run_cli("resume", "stopped", f"manifest={moved_data}/clips.csv")
    require_error(result, f"train: 1 row(s) with changed files ({name})")


def test_interrupted_repeat_keeps_the_old_result_and_the_notice(project, original):
    output = project / "finished"
    old_files = {name: (output / name).read_bytes() for name in ("settings.yaml", "result.json")}
    old_manifest = (project / "data/clips.csv").read_bytes()
    write_rows(original.rows[:-4])
    run_until_interrupted("continual", *ARGUMENTS, "output=finished", "zero=1")
    assert {name: (output / name).read_bytes() for name in old_files} == old_files

    result = run_cli("resume", "finished")
    assert get_executed_steps(result) == LAST_STEPS
    rerun = run_cli("continual", *ARGUMENTS, "output=finished")
    for text in (result.stdout, rerun.stdout, (output / "report.html").read_text()):
        assert f"test: 4 row(s) removed ({original.rows[-4]['rgb']}, " in text
        assert NOT_COMPARABLE in text
    changes = json.loads((output / "result.json").read_text())["data_changes"][""]
    assert (changes["comparable"], changes["rows"][0]["count"]) == (False, 4)
    [archive] = (output / "_previous").iterdir()
    assert {name: (archive / name).read_bytes() for name in old_files} == old_files
    [archived_manifest] = archive.glob("manifests/*/manifest.csv")
    assert archived_manifest.read_bytes() == old_manifest


def test_new_output_reports_changed_data_when_it_reuses_stages(project, original, tmp_path):
    arguments = "continual", *ARGUMENTS, "cache=finished/cache"
    assert "changed" not in run_cli(*arguments, f"output={tmp_path}/same").stdout
    write_rows(original.rows[:-1])
    stdout = run_cli(*arguments, f"output={tmp_path}/fewer").stdout
    assert f"in {project}/finished, whose training this run reuses" in stdout
    assert "test: 1 row(s) removed" in stdout


def test_output_without_a_record_reports_that_its_data_differ(project, original):
    for name in ("run.json", "result.json"):
        os.remove(f"finished/{name}")
    write_rows(original.rows[:-1])
    stdout = run_cli("continual", *ARGUMENTS, "output=finished").stdout
    assert "The metrics may not be comparable" in stdout


@pytest.mark.slow
def test_adaptation_resumes_with_the_manifest_of_several_splits(project, original, tmp_path):
    rows = [
        {"label": row["label"], "rgb": row["rgb"], "split_1": row["split"], "split_2": row["split"]}
        for row in original.rows
    ]
    write_rows(rows)
    network = "backbone.weights=random", "backbone.width=16", "clip.frames=2", "clip.size=32"
    arguments = "adapt", "manifest=data/clips.csv", "modalities=rgb", "epochs=1", *network
    arguments += (f"output={tmp_path}/out",)
    run_until_interrupted(*arguments)
    with chdir(tmp_path):
        steps = get_executed_steps(run_cli("resume", "out"))
    assert {step.partition(": ")[2] for step in steps} == set(LAST_STEPS)
    rows[-1]["split_2"] = "val"
    write_rows(rows)
    assert run_cli(*arguments).stdout.count("test: 1 row(s) moved to val") == 1
    reports = [(tmp_path / f"out/split_{number}/report.html").read_text() for number in (1, 2)]
    assert [NOT_COMPARABLE in report for report in reports] == [False, True]


def test_search_resumes_as_a_search_and_its_best_recipe_trains_anew(project, tmp_path, monkeypatch):
    from cm2ray.pipeline.search import search

    arguments = "search", *ARGUMENTS, f"output={tmp_path}/search", "cache=finished/cache"
    run_until_interrupted(*arguments, owner=search, method="_search_stage")
    # The trials need Ray. Here the recipe's own values win without any.
    monkeypatch.setattr(search, "_render_trials", lambda *_, **__: {"search.json": b"[]"})
    monkeypatch.setattr(search, "_search_stage", lambda context, *_: (context.settings, {}))
    with chdir(tmp_path):
        assert get_executed_steps(run_cli("resume", "search")) == []
    for recipe, trains in (("best.yaml", True), ("settings.yaml", False)):
        result = run_cli("continual", tmp_path / "search" / recipe, f"output={tmp_path}/{trains}")
        assert any(step.startswith("train rgb") for step in get_executed_steps(result)) == trains


@pytest.mark.slow
def test_ablation_resumes_as_an_ablation(project, tmp_path):
    settings = "modalities=[rgb,ir]", "ablate.seeds=1", "ablate.labels=[]"
    run_until_interrupted("ablate", *ARGUMENTS, *settings, f"output={tmp_path}/out")
    with chdir(tmp_path):
        steps = get_executed_steps(run_cli("resume", "out"))
    assert not any("train" in step for step in steps)
    assert storage.read_json(f"{tmp_path}/out/ablation.json")["tables"]


@pytest.mark.cluster
@pytest.mark.slow
def test_job_resumes_on_a_new_cluster_after_its_head_is_killed(project, bucket, tmp_path_factory):
    upload(project / "data", f"{bucket}/data")
    command = [
        *("python", "jobs/continual.py", *ARGUMENTS, f"manifest={bucket}/data/clips.csv"),
        *(f"text.weights={project}/clip", "modalities=rgb", "epochs=10", "train.batch_size=4"),
    ]
    output = f"{bucket}/killed"

    def list_stage_files():
        return [name for name, _ in storage.list_files(f"{output}/cache/stage")]

    with local_head(tmp_path_factory.mktemp("first")) as head:
        result = head(*command, f"output={output}", options=["--no-wait", "--submission-id=first"])
        assert result.returncode == 0, result.stderr
        wait_until(lambda: any("checkpoints/" in name for name in list_stage_files()), 300)
        head_process = psutil.Process(head.process.pid)
        for process in [head_process, *head_process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert not any(name.endswith("done.json") for name in list_stage_files())
    assert any(metadata.size for _, metadata in storage.list_files(f"{output}/logs"))
    [run] = json.loads(run_cli("runs", bucket, "--json").stdout)["runs"]
    assert (run["state"], run["ray_job_id"]) == ("killed", "first")

    with local_head(tmp_path_factory.mktemp("second")) as head:
        steps = get_executed_steps(head("python", "jobs/resume.py", output))
        get_executed_steps(head(*command, f"output={bucket}/undisturbed"))
    assert steps[0].startswith("train rgb")
    assert read_model(output) == read_model(f"{bucket}/undisturbed")
    attempts = storage.read_json(f"{output}/run.json")["attempts"]
    assert [attempt["state"] for attempt in attempts] == ["killed", "finished"]
    assert [attempt["cluster"]["nodes"][0]["CPU"] for attempt in attempts] == [2, 2]
