"""`cm2ray runs`, the comparison of two runs' rows, and the upload of a growing log."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import wait_until

from cm2ray import storage
from cm2ray.data.manifest_reading import read_manifests
from cm2ray.pipeline.data_changes import compare_rows
from cm2ray.pipeline.data_snapshot import DataSnapshot
from cm2ray.pipeline.lock import Lock
from cm2ray.runtime.log import log_to_directory

METRICS = {"test": {"rgb": {"clips": 12, "top1": 75.0}}}


def write_output(output, state, day, **settings):
    attempt = {"state": state, "started": f"2027-01-0{day}T00:00:00+00:00", "versions": {}}
    attempt |= {"ray_job_id": None, "commit": None, "driver": {}}
    data = dict.fromkeys(["manifest", "manifest_digest", "directory", "manifest_copy"], "")
    record = {
        "command": "continual",
        "output": output,
        "cache": f"{output}/cache",
        "working_directory": "/",
        "settings": {"output": output, "precision": "fp32", "seed": 0, "sensors": {}} | settings,
        "data": data | {"row_files": {}},
        "attempts": [attempt],
    }
    storage.write_json(f"{output}/cm2ray.json", {})
    storage.write_json(f"{output}/run.json", record)
    storage.write_json(f"{output}/metrics.json", METRICS)


def list_runs(cli, root):
    status, stdout, stderr = cli("runs", root, "--json")
    assert status == 0, stderr
    return {run["output"].removeprefix(f"{root}/"): run for run in json.loads(stdout)["runs"]}


def test_runs_lists_states_differing_settings_and_metrics(cli, directory):
    write_output(f"{directory}/team/a", "finished", 2, train={"lr": 0.1}, name="first")
    write_output(f"{directory}/b", "failed", 3, train={"lr": 0.2}, sensors={"ir": {"epochs": 3}})
    storage.write_json(f"{directory}/cache/cm2ray.json", {})
    write_output(f"{directory}/cache/hidden", "finished", 1)
    for name in ("old", "old-unfinished"):
        storage.write_json(f"{directory}/{name}/cm2ray.json", {})
        storage.write_bytes(f"{directory}/{name}/logs/20260304-120000-1.log", b"")
    storage.write_json(f"{directory}/old/metrics.json", METRICS)
    storage.write_bytes(f"{directory}/old/settings.yaml", b"seed: 0\ntrain: {lr: 0.3}")
    storage.write_json(f"{directory}/corrupt/cm2ray.json", {})
    storage.write_bytes(f"{directory}/corrupt/run.json", b"{")
    runs = list_runs(cli, directory)
    rows = [(name, run["state"], run["settings"], run["metrics"]) for name, run in runs.items()]
    assert rows == [
        ("corrupt", "unreadable", {}, {}),
        ("old", "finished", {"train.lr": 0.3}, METRICS),
        ("old-unfinished", "unfinished", {}, {}),
        ("team/a", "finished", {"train.lr": 0.1}, METRICS),
        ("b", "failed", {"train.lr": 0.2, "sensors.ir.epochs": 3}, {}),
    ]
    assert runs["team/a"]["name"] == "first"
    assert runs["old"]["started"].startswith("2026-03-0")
    assert cli("runs", f"{directory}/missing")[0] == 2


def test_run_is_running_only_while_its_lock_has_a_heartbeat(cli, directory, monkeypatch):
    monkeypatch.setattr("cm2ray.pipeline.lock._HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr("cm2ray.pipeline.lock.HEARTBEAT_TIMEOUT_SECONDS", 1.5)
    for name in ("alive", "stale", "unlocked"):
        write_output(f"{directory}/{name}", "running", 1)
    storage.write_bytes(f"{directory}/stale/.lock", b"process 1")
    with Lock({"output": f"{directory}/alive"}):
        states = {name: run["state"] for name, run in list_runs(cli, directory).items()}
    assert states == {"alive": "running", "stale": "killed", "unlocked": "killed"}
    assert 0 < storage.get_age_seconds(f"{directory}/stale/.lock") < 60


def test_runs_prints_user_text_literally_and_imports_no_torch_or_ray(tmp_path):
    write_output(f"{tmp_path}/a", "finished", 1, name="[red]x\x1b[2J\nb")
    os.symlink(tmp_path, tmp_path / "loop")
    code = "import sys; sys.modules.update(torch=None, ray=None); import cm2ray.cli as c; c.main()"
    stdout = subprocess.check_output([sys.executable, "-c", code, "runs", tmp_path], text=True)
    assert stdout.splitlines() == [
        r"a  finished  continual  2027-01-01T00:00:00+00:00  [red]x\x1b[2J\nb",
        "  test rgb: clips 12, top1 75.0",
    ]


@pytest.fixture
def read_rows(tmp_path, monkeypatch):
    """Returns the table of a manifest's lines. Its files are `a.mp4` to `g.mp4`."""
    monkeypatch.chdir(tmp_path)
    for letter in "abcdefg":
        Path(f"{letter}.mp4").write_text(letter)

    def read_table(lines):
        Path("clips.csv").write_text("\n".join(["rgb,label,split,start,end", *lines.split()]))
        return DataSnapshot(read_manifests("clips.csv"), ["label"]).tables[""]

    return read_table


def test_each_kind_of_change_is_counted_in_its_split(read_rows):
    old = read_rows(
        "a.mp4,x,train b.mp4,x,train c.mp4,x,train d.mp4,x,val "
        "e.mp4,x,test,0,1 e.mp4,x,test,1,2 e.mp4,x,test,2,3"
    )
    Path("d.mp4").write_text("another recording")
    new = read_rows(
        "f.mp4,x,train e.mp4,x,test,2,3 d.mp4,x,val c.mp4,x,test b.mp4,y,train a.mp4,x,train"
    )
    assert compare_rows(old, new, "then").describe() == [
        "The data changed since then.",
        "test: 2 row(s) removed (e.mp4 seconds 0 to 1, e.mp4 seconds 1 to 2).",
        "train: 1 row(s) added (f.mp4).",
        "train: 1 row(s) moved to test (c.mp4).",
        "train: 1 row(s) relabelled (b.mp4 from 'x' to 'y').",
        "val: 1 row(s) with changed files (d.mp4).",
        "val or test changed, so the metrics are not comparable with that run's.",
    ]


def test_reordering_and_renaming_change_nothing_and_train_keeps_metrics_comparable(read_rows):
    old = read_rows("a.mp4,x,train b.mp4,y,test")
    os.rename("a.mp4", "renamed.mp4")
    assert compare_rows(old, read_rows("b.mp4,y,test renamed.mp4,x,train"), "then") is None
    assert compare_rows(old, read_rows("c.mp4,x,train b.mp4,y,test"), "then").comparable


def test_remote_log_is_readable_while_it_grows_with_linear_traffic(bucket, monkeypatch):
    monkeypatch.setattr("cm2ray.runtime.log_upload._INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr("cm2ray.runtime.log_upload._SEGMENT_BYTES", 100)
    uploaded_sizes = []
    write_bytes = storage.write_bytes

    def count_upload(uri, content):
        uploaded_sizes.append(len(content))
        write_bytes(uri, content)

    def read_segments():
        names = sorted(name for name, _ in storage.list_files(bucket))
        return [storage.read_bytes(f"{bucket}/{name}").decode() for name in names]

    monkeypatch.setattr(storage, "write_bytes", count_upload)
    lines = []
    with log_to_directory(f"{bucket}/logs"):
        for number in range(10):
            lines.append(f"{number:49}\n")
            sys.stdout.write(lines[-1])
            wait_until(lambda: "".join(read_segments()) == "".join(lines))
    assert read_segments() == ["".join(lines)]
    # Uploading the complete log after each line would send 2,750 bytes.
    assert sum(uploaded_sizes) == 750
