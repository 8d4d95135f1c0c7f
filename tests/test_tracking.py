"""Tracking against a real MLflow server on loopback, W&B in offline mode, and broken trackers."""

import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
from operator import methodcaller
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml
from mlflow_server import run_mlflow_server
from support import (
    find_free_port,
    get_executed_steps,
    require_program,
    run_cli,
    run_job,
    wait_until,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_adapt import train_recipe

from cm2ray.config import load_settings, parse_arguments
from cm2ray.tracking import sender
from cm2ray.tracking.interface import RunInfo
from cm2ray.tracking.registry import create_tracker
from cm2ray.tracking.session import RunDescription, TrackedSearch, TrialResult, open_session

PASSWORD = "hunter2-for-tests"
EPOCHS = [{"epoch": 1, "step": 5, "val_score": 80.0}, {"epoch": 2, "step": 10, "val_score": 65.0}]
TRIALS = [
    TrialResult("rgb-trial-1", "finished", {"score": 80.0}, "", EPOCHS, []),
    TrialResult("rgb-trial-2", "stopped", {"score": 79.5}, "", EPOCHS[:1], []),
    TrialResult("rgb-trial-3", "failed", {}, "out of memory", [], []),
]


@pytest.fixture(autouse=True)
def tracker_environment(tmp_path_factory):
    """No test may reach a tracker that it did not start."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "WANDB_"))}
    directory = str(tmp_path_factory.mktemp("wandb"))
    variables = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_EXPERIMENT_NAME": uuid.uuid4().hex,
        "MLFLOW_TRACKING_URI": f"http://user:{PASSWORD}@127.0.0.1:{find_free_port()}",
        "WANDB_BASE_URL": f"http://127.0.0.1:{find_free_port()}",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
    }
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        variables[f"WANDB_{name}"] = directory
    with mock.patch.dict(os.environ, inherited | variables, clear=True):
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture(scope="module")
def mlflow_uri(tmp_path_factory):
    with run_mlflow_server(tmp_path_factory.mktemp("mlflow"), find_free_port()) as uri:
        yield uri


@pytest.fixture
def client(mlflow_uri, tracker_environment):
    from mlflow import MlflowClient

    os.environ["MLFLOW_TRACKING_URI"] = mlflow_uri.replace("//", f"//user:{PASSWORD}@")
    return MlflowClient(mlflow_uri)


def list_mlflow_runs(client):
    experiment = client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
    runs = client.search_runs([experiment.experiment_id])
    return sorted(runs, key=lambda run: run.info.run_name)


def get_curve(client, run, key):
    history = client.get_metric_history(run.info.run_id, key)
    return sorted((metric.step, metric.value) for metric in history)


def read_wandb_records(path):
    """A ``.wandb`` file is a LevelDB log: blocks of 32 KiB that hold fragments of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    offset = 7
    fragments = b""
    while offset + 7 <= len(content):
        if (remaining := -offset % 32768) and remaining < 7:
            offset += remaining
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        fragments += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):
            yield Record.FromString(fragments)
            fragments = b""


def read_wandb_runs():
    """By ID, as `wandb sync` combines the files of one run."""

    def decode(items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    runs = {}
    paths = Path(os.environ["WANDB_DIR"]).glob("wandb/offline-run-*/*.wandb")
    for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns):
        run = runs.setdefault(path.stem, SimpleNamespace(config={}, summary={}, history=[]))
        for record in read_wandb_records(path):
            run.config |= decode(record.config.update)
            run.summary |= decode(record.summary.update)
            if record.HasField("run"):
                run.info = record.run
            if record.HasField("history"):
                run.history.append(decode(record.history.item))
            if record.HasField("exit"):
                run.exit_code = record.exit.exit_code
    return sorted(runs.values(), key=lambda run: run.info.display_name)


def start_session(output, tracker_name, on_warning=print):
    description = RunDescription(str(output), "main", {"team": "cabin"}, {"epochs": 2}, {})
    return open_session(description, {tracker_name: create_tracker(tracker_name)}, on_warning)


def log_search(output, tracker_name, search_key="a"):
    with start_session(output, tracker_name) as session:
        session.start_search(TrackedSearch("rgb", search_key, lambda name: {"lr": int(name[-1])}))
        session.log_report("rgb-trial-1", EPOCHS[0], is_epoch=True)
        for trial in TRIALS:
            session.log_trial(trial)
        session.mark_winner("rgb-trial-1")


def train_demo(manifest, output, *arguments):
    small_run = [f"manifest={manifest}", "modalities=[rgb]", "epochs=2", "text.prefix="]
    return run_cli("continual", "demo", *small_run, f"output={output}", *arguments)


def read_history(output):
    [record] = output.glob("cache/stage/*/done.json")
    return json.loads(record.read_text())["history"]


def test_stored_settings_with_search_trackers_load(tmp_path):
    tree = load_settings("demo", {}).to_tree()
    for key in ("trackers", "name", "tags"):
        del tree[key]
    for trackers in ([], ["mlflow"]):
        tree["search"]["trackers"] = trackers
        (tmp_path / "settings.yaml").write_text(yaml.safe_dump(tree))
        assert load_settings(tmp_path / "settings.yaml", {}).trackers == trackers


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("tags=[007,no]", ["007", "no"]),
        ("tags=a,b", ["a", "b"]),
        ("tags.rig=1.10", {"rig": "1.10"}),
    ],
)
def test_name_and_tags_stay_text(argument, expected):
    settings = load_settings(*parse_arguments(["demo", "name=007", argument]))
    assert (settings.name, settings.tags) == ("007", expected)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("trackers=[mlflow]", "pip install mlflow-skinny"),
        ("trackers=[neptune]", "'mlflow' or 'wandb'"),
        ("search.trackers=[mlflow]", "Did you mean 'trackers'"),
    ],
)
def test_unusable_tracker_is_rejected_before_any_work(tmp_path, monkeypatch, argument, message):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    monkeypatch.delitem(sys.modules, "cm2ray.tracking.mlflow_tracker", raising=False)
    result = run_cli("continual", "demo", f"output={tmp_path}", argument)
    assert result.returncode == 2 and message in result.stderr
    assert not list(tmp_path.iterdir())


def test_run_is_logged_to_wandb_although_mlflow_is_down(demo_manifest, tmp_path):
    arguments = ["trackers=[mlflow,wandb]", "name=first", "tags={team: cabin}"]
    result = train_demo(demo_manifest, tmp_path, *arguments)
    assert get_executed_steps(result)
    [warning] = [line for line in result.stdout.splitlines() if "Tracking" in line]
    assert "mlflow" in warning and "Connection refused" in warning
    [log] = tmp_path.glob("logs/*.log")
    assert "Traceback" not in result.stdout + result.stderr + log.read_text()
    assert PASSWORD not in result.stdout + result.stderr + log.read_text()

    [run] = read_wandb_runs()
    assert (run.info.display_name, run.info.tags, run.exit_code) == ("first", ["team=cabin"], 0)
    assert run.config["epochs"] == 2
    assert run.summary["model_uri"] == f"{tmp_path}/model"
    test_metrics = json.loads((tmp_path / "metrics.json").read_text())["test"]["rgb"]
    assert {key: run.summary[f"test/rgb/{key}"] for key in test_metrics} == test_metrics
    losses = [row["train-rgb/loss"] for row in run.history if "train-rgb/epoch" in row]
    assert losses == [epoch["loss"] for epoch in read_history(tmp_path)]
    assert not get_executed_steps(train_demo(demo_manifest, tmp_path, "name=other", "tags=[x]"))


@pytest.mark.slow
def test_ablation_logs_curves_of_each_stage_under_its_own_name(demo_manifest, tmp_path):
    arguments = [f"manifest={demo_manifest}", f"output={tmp_path}", "modalities=[rgb,ir]"]
    arguments += ["epochs=2", "ablate.seeds=1", "ablate.labels=[2]", "trackers=[wandb]"]
    assert get_executed_steps(run_cli("ablate", "demo", "text.prefix=", *arguments))
    [run] = read_wandb_runs()
    records = tmp_path.glob("cache/stage/*/done.json")
    histories = [json.loads(record.read_text())["history"] for record in records]
    expected_curves = [[epoch["loss"] for epoch in history] for history in histories]
    names = {name for row in run.history for name in row if re.fullmatch(r"[^/]+/loss", name)}
    curves = [[row[name] for row in run.history if name in row] for name in names]
    assert sorted(curves) == sorted(expected_curves)


@pytest.mark.slow
def test_adapt_logs_step_metrics_and_results(tmp_path, tiny_extractors):
    metrics = train_recipe(
        "epic100",
        tmp_path,
        tiny_extractors,
        {"audio": "audio", "flow": "flow"},
        trackers=["wandb"],
        epochs=2,
    )
    [run] = read_wandb_runs()
    assert any(name.endswith("/step/gradient_norm") for row in run.history for name in row)
    for subset, values in metrics["val"].items():
        assert {key: run.summary[f"val/{subset}/{key}"] for key in values} == values


class FlakyTracker:
    """Fails with each of ``errors`` in turn, and records the calls that succeed."""

    def __init__(self, errors):
        self.errors = errors
        self.values = []

    def open_run(self, info):
        return self

    def is_transient(self, error):
        return isinstance(error, ConnectionError)

    def log_value(self, value):
        if self.errors:
            raise self.errors.pop(0)
        self.values.append(value)


def test_sender_skips_rejected_update_and_retries_in_order(monkeypatch):
    monkeypatch.setattr(sender, "RETRY_SECONDS", 0.01)
    monkeypatch.setenv("WANDB_API_KEY", "key-for-tests")
    rejection = ValueError(f"key-for-tests at http://user:{PASSWORD}@host")
    tracker = FlakyTracker([rejection, ConnectionError(), ConnectionError()])
    warnings = []
    flaky_sender = sender.Sender("flaky", tracker, warnings.append)
    flaky_sender.start()
    for value in range(3):
        flaky_sender.submit(RunInfo("id", "name", {}), methodcaller("log_value", value))
    wait_until(lambda: len(tracker.values) == 2)
    flaky_sender.close()
    assert tracker.values == [1, 2]
    [warning] = warnings
    assert "*** at http://***@host" in warning


def test_hanging_tracker_delays_exit_by_stall_timeout_only(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "STALL_TIMEOUT_SECONDS", 0.3)
    release = threading.Event()
    tracker = SimpleNamespace(open_run=lambda info: release.wait(), is_transient=lambda _: False)
    warnings = []
    description = RunDescription(str(tmp_path), "main", {}, {}, {})
    start_seconds = time.monotonic()
    with open_session(description, {"hanging": tracker}, warnings.append) as session:
        session.log_stage("train rgb", "key", EPOCHS, [])
    release.set()
    assert time.monotonic() - start_seconds < 3
    assert len(warnings) == 1 and "timed out" in warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("tracker_name", ["mlflow", "wandb"])
def test_process_exits_although_server_never_responds(tmp_path, tracker_name):
    code = (
        "import sys, test_tracking as t\n"
        "with t.start_session(*sys.argv[1:], print) as session:\n"
        "    session.log_stage('train rgb', 'key', t.EPOCHS, [])"
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"http://127.0.0.1:{server.getsockname()[1]}"
        variables = {"MLFLOW_TRACKING_URI": uri, "WANDB_BASE_URL": uri, "WANDB_MODE": "online"}
        variables["WANDB_API_KEY"] = "a" * 40
        result = subprocess.run(
            [sys.executable, "-c", code, tmp_path, tracker_name],
            env=os.environ | variables,
            cwd=Path(__file__).parent,
            capture_output=True,
            text=True,
            timeout=75,
        )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert result.stdout.count("may be incomplete") == 1


@pytest.mark.slow
def test_mlflow_gets_one_complete_run_for_each_output(client, demo_manifest, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    arguments = ["trackers=[mlflow]", "tags=[baseline]", f"cache={first}/cache"]
    for output, extra_arguments in ((first, []), (first, ["zero=1"]), (second, [])):
        result = train_demo(demo_manifest, output, *arguments, *extra_arguments)
        assert result.returncode == 0 and "Tracking" not in result.stdout, result.stdout
    history = read_history(first)
    runs = list_mlflow_runs(client)
    for run, output in zip(runs, (first, second), strict=True):
        assert (run.info.run_name, run.info.status) == (output.name, "FINISHED")
        assert run.data.params["epochs"] == "2"
        assert run.data.tags["baseline"] == "true"
        assert run.data.tags["model_uri"] == f"{output}/model"
        expected_curve = [(epoch["epoch"], epoch["val_loss"]) for epoch in history]
        assert get_curve(client, run, "train-rgb/val_loss") == expected_curve
        for key, value in json.loads((output / "metrics.json").read_text())["test"]["rgb"].items():
            assert get_curve(client, run, f"test/rgb/{key}") == [(0, value)]
        [curves_directory] = output.glob("tensorboard/*")
        events = EventAccumulator(str(curves_directory)).Reload().Scalars("step/text_loss")
        expected_curve = [(event.step, pytest.approx(event.value)) for event in events]
        assert get_curve(client, run, "train-rgb/step/text_loss") == expected_curve
        artifacts = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
        assert artifacts == {"metrics.json", "report.html"}
    for path in tmp_path.rglob("*"):
        assert path.is_dir() or PASSWORD.encode() not in path.read_bytes(), path


@pytest.mark.slow
def test_mlflow_lists_each_trial_once_after_rerun(client, tmp_path):
    log_search(tmp_path, "mlflow")
    log_search(tmp_path, "mlflow")
    main, *trials = list_mlflow_runs(client)
    assert [run.info.run_name for run in trials] == [trial.name for trial in TRIALS]
    assert [run.info.status for run in trials] == ["FINISHED", "KILLED", "FAILED"]
    assert [run.data.tags["winner"] for run in trials] == ["true", "false", "false"]
    assert [run.data.params for run in trials] == [{"lr": "1"}, {"lr": "2"}, {"lr": "3"}]
    assert [get_curve(client, run, "score") for run in trials] == [[(0, 80)], [(0, 79.5)], []]
    assert get_curve(client, trials[0], "val_score") == [(1, 80), (2, 65)]
    assert {run.data.tags["mlflow.parentRunId"] for run in trials} == {main.info.run_id}

    log_search(tmp_path, "mlflow", search_key="b")
    _, *trials = list_mlflow_runs(client)
    flags = sorted((run.data.tags["superseded"], run.data.tags["winner"]) for run in trials)
    assert flags == [("false", "false")] * 2 + [("false", "true")] + [("true", "false")] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("error", "status"), [(OSError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_mlflow_shows_unsuccessful_run_and_its_open_trial(client, tmp_path, error, status):
    warnings = []
    with pytest.raises(error), start_session(tmp_path, "mlflow", warnings.append) as session:
        session.start_search(TrackedSearch("rgb", "a", lambda name: {"é/..//?": 1}))
        session.log_report("rgb-trial-1", EPOCHS[0], is_epoch=True)
        session.log_results({"..": {"rejected": 1}}, {}, {})
        raise error
    assert [run.info.status for run in list_mlflow_runs(client)] == [status] * 2
    assert len(warnings) == 1


@pytest.mark.slow
def test_wandb_lists_each_trial_once_after_rerun(tmp_path):
    log_search(tmp_path, "wandb")
    log_search(tmp_path, "wandb")
    _, *trials = read_wandb_runs()
    assert [run.info.display_name for run in trials] == [trial.name for trial in TRIALS]
    assert [run.exit_code for run in trials] == [0, 255, 1]
    assert [run.summary["state"] for run in trials] == [trial.state for trial in TRIALS]
    assert [run.summary["winner"] for run in trials] == [True, False, False]
    assert [run.summary.get("score") for run in trials] == [80, 79.5, None]
    assert [run.config["lr"] for run in trials] == [1, 2, 3]
    assert {run.info.run_group for run in trials} == {"main"}


@pytest.mark.slow
def test_trackers_connect_only_to_loopback(client, tmp_path):
    strace = require_program(shutil.which("strace"), "strace")
    code = (
        "import sys, test_tracking as t\n"
        "t.log_search(sys.argv[1], 'mlflow')\n"
        "t.log_search(sys.argv[1], 'wandb')"
    )
    trace = tmp_path / "trace"
    command = [strace, "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", trace]
    command += [sys.executable, "-c", code, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)
    addresses = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert set(addresses) == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.cluster
def test_search_json_and_both_trackers_agree(client, demo_manifest, tmp_path):
    arguments = [f"manifest={demo_manifest}", f"output={tmp_path}", "modalities=[rgb]", "epochs=4"]
    arguments += ["search.trials=3", "search.grace=1", "trackers=[mlflow,wandb]", "name=main"]
    result = run_job("search", "demo", *arguments, "search.space.train.lr={choices: [1e-9, 2e-3]}")
    assert result.returncode == 0 and "Tracking" not in result.stdout, result.stdout + result.stderr
    [stage] = json.loads((tmp_path / "search.json").read_text())
    _, *mlflow_runs = list_mlflow_runs(client)
    _, *wandb_runs = read_wandb_runs()
    for trial, mlflow_run, wandb_run in zip(stage["trials"], mlflow_runs, wandb_runs, strict=True):
        assert trial["name"] == mlflow_run.info.run_name == wandb_run.info.display_name
        assert trial["score"] == mlflow_run.data.metrics["score"] == wandb_run.summary["score"]
        assert trial["state"] == mlflow_run.data.tags["state"] == wandb_run.summary["state"]
        assert wandb_run.summary["winner"] == (trial["number"] == stage["winner"])
        assert float(mlflow_run.data.params["train.lr"]) == trial["values"]["train.lr"]
        assert get_curve(client, mlflow_run, "step/gradient_norm")
