"""Concurrent runs on one cache, and the pruning of what no run uses."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from support import get_executed_steps, run_cli
from test_graph import CountStep, RecordingRuntime, ToyTrainingStep

from cm2ray import storage
from cm2ray.config import load_settings
from cm2ray.errors import UserError
from cm2ray.pipeline import lock, shared_cache
from cm2ray.pipeline.graph import Graph
from cm2ray.pipeline.step import ClipFiles
from cm2ray.pipeline.workspace import Workspace
from cm2ray.signals.fingerprints import FileIndex


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(shared_cache, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(shared_cache, "_LEASE_TIMEOUT_SECONDS", 1.5)


def create_workspace(directory, name):
    overrides = {"output": f"{directory}/{name}", "cache": f"{directory}/cache"}
    workspace = Workspace(load_settings("demo", overrides))
    workspace.write_markers()
    return workspace


def run_steps(directory, name, events, targets):
    workspace = create_workspace(directory, name)
    with workspace.lock:
        return Graph(workspace, RecordingRuntime(events)).run_steps(targets)


def stop_heartbeat(workspace):
    workspace.lock._released.set()
    workspace.lock._heartbeat_thread.join()


class SlowStep(CountStep):
    def compute_result(self, results):
        time.sleep(0.2)
        return super().compute_result(results)


def test_concurrent_runs_compute_each_step_once(directory):
    events = []

    def run_graph(name):
        leaves = [SlowStep(f"leaf {index}", events) for index in range(4)]
        stage = ToyTrainingStep("stage", leaves)
        root = SlowStep("root", events, inputs=[stage], operands=leaves)
        return run_steps(directory, name, events, [root])[root].count

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run_graph, "abc")) == [5, 5, 5]
    assert sorted(events[:4]) == [f"leaf {index}" for index in range(4)]
    assert events[4:] == [["stage"], "root"]
    assert not list(storage.list_files(f"{directory}/cache/locks"))


def test_different_steps_take_turns_at_the_same_clip_files(tmp_path):
    writer = threading.Lock()

    @dataclass(eq=False)
    class WritingStep(SlowStep):
        def locate_clip_files(self, results):
            return ClipFiles(f"{tmp_path}/cache/clips/format", "rgb", [])

        def compute_result(self, results):
            assert not writer.locked()
            with writer:
                return super().compute_result(results)

    events = []
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: run_steps(tmp_path, n, events, [WritingStep(n, events)]), "abc"))
    assert sorted(events) == ["a", "b", "c"]


def test_live_run_keeps_its_lock_and_dead_run_loses_it_to_one_waiter(directory):
    holder, *waiters = (create_workspace(directory, name) for name in "abcd")

    def try_locks(seconds):
        deadline = time.monotonic() + seconds
        results = []
        with ThreadPoolExecutor(len(waiters)) as pool:
            while time.monotonic() < deadline and not any(results):
                results = list(pool.map(lambda run: run.shared_cache.try_lock("step"), waiters))
                time.sleep(0.05)
        return sum(results)

    with holder.lock, waiters[0].lock, waiters[1].lock, waiters[2].lock:
        assert holder.shared_cache.try_lock("step")
        assert try_locks(2) == 0
        stop_heartbeat(holder)
        assert try_locks(30) == 1


def test_resumed_run_takes_its_own_locks_at_once(tmp_path):
    killed = create_workspace(tmp_path, "a")
    killed.lock.__enter__()
    assert killed.shared_cache.try_lock("step")
    stop_heartbeat(killed)
    resumed = create_workspace(tmp_path, "a")
    with resumed.lock:
        assert resumed.shared_cache.try_lock("step")


def test_lock_names_the_ray_job(tmp_path, monkeypatch):
    config = {"metadata": {"job_submission_id": "raysubmit_abc"}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(config))
    with create_workspace(tmp_path, "a").lock:
        second = create_workspace(tmp_path, "a")
        with pytest.raises(UserError, match=r"output: another run .*Ray job raysubmit_abc"):
            second.lock.__enter__()


def test_file_index_keeps_the_entries_of_a_concurrent_run(tmp_path):
    indices = [FileIndex(f"{tmp_path}/files.json") for _ in range(2)]
    for number, index in enumerate(indices):
        (tmp_path / f"{number}.mp4").write_text(str(number))
        index.get_fingerprints([f"{tmp_path}/{number}.mp4"])
    for index in indices:
        index.save()
    assert len(storage.read_json(f"{tmp_path}/files.json").keys() - {"checksum"}) == 2


def test_pruning_removes_exactly_what_a_deleted_run_added(demo_manifest, tiny_clip, tmp_path):
    cache = tmp_path / "cache"
    data = shutil.copytree(demo_manifest.parent, tmp_path / "data")
    header, *rows = demo_manifest.read_text().splitlines()
    for name, selected_rows in (("a", rows[::10]), ("b", rows[::5])):
        (data / f"{name}.csv").write_text("\n".join([header, *selected_rows]))

    def train(name, *overrides):
        manifest = data / f"{name}.csv"
        paths = [f"manifest={manifest}", f"output={tmp_path / name}", f"cache={cache}"]
        settings = [f"text.weights={tiny_clip}", "modalities=[rgb,ir]", "epochs=1", *overrides]
        return get_executed_steps(run_cli("continual", "demo", *paths, *settings))

    def list_cache():
        return {name: metadata.size for name, metadata in storage.list_files(str(cache))}

    train("a")
    first_names = list_cache().keys()
    train("b", "seed=1")
    sizes = list_cache()
    summary = json.loads(run_cli("cache", cache, "--json").stdout)
    assert (summary["bytes"], summary["unused_bytes"]) == (sum(sizes.values()), 0)

    shutil.rmtree(tmp_path / "b")
    with create_workspace(tmp_path, "c").lock:
        assert "A run is using" in run_cli("cache", cache, "--prune").stderr
    assert list_cache() == sizes
    assert run_cli("cache", cache, "--prune").returncode == 0
    assert list_cache().keys() == first_names
    assert train("a") == []
    assert "is not a cm2ray cache" in run_cli("cache", tmp_path / "a", "--prune").stderr
