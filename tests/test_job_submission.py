"""The RayJobs' entrypoints, with small overrides, on a two-CPU cluster with everything on S3."""

import json
import os
import shlex
import subprocess
import urllib.request

import pytest
import yaml
from nodes import BIN, local_head
from support import ROOT, SMALL_RUN, upload, wait_until

from cm2ray import storage

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    with local_head(tmp_path_factory.mktemp("home")) as submit:
        yield submit


@pytest.fixture
def rayjob(head, bucket, demo_manifest):
    upload(demo_manifest.parent, f"{bucket}/data")

    def submit_job(name, *overrides):
        resource = yaml.safe_load((ROOT / f"cluster/rayjob-{name}.yaml").read_text())
        entrypoint = resource["spec"]["entrypoint"]
        entrypoint = entrypoint.replace("s3://BUCKET", bucket).replace("/opt/cm2ray/", "")
        local_overrides = "device=cpu", "clip.size=32", "trackers=[]"
        result = head(*shlex.split(entrypoint), *local_overrides, *overrides)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout, f"{bucket}/runs/{name}"

    return submit_job


@pytest.fixture
def tiny_clip_overrides(tiny_clip):
    weights = f"encoder.weights={tiny_clip}", f"text.weights={tiny_clip}"
    return (
        *weights,
        "encoder.tuning=frozen",
        "train.batch_size=16",
        "train.lr=3e-3",
        "train.new_lr=null",
    )


def test_kuberay_health_checks_pass_in_their_own_environment(head):
    # The kubelet's liveness and readiness probes send no token.
    probe_url = f"http://127.0.0.1:{head.agent_port}/api/healthz"
    assert wait_until(lambda: urllib.request.urlopen(probe_url, timeout=5)).status == 200
    # A worker's init container gets the token, but not the variables of `envFrom`.
    environment = {k: v for k, v in head.environment.items() if not k.startswith("AWS_")}
    environment["RAY_AUTH_MODE"] = "token"
    command = [BIN / "ray", "health-check", "--address", f"127.0.0.1:{head.gcs_port}"]
    assert subprocess.run(command, env=environment).returncode == 0


def test_continual_job_learns_on_two_zero_2_workers(rayjob, tiny_clip_overrides, bucket, cli):
    stdout, output = rayjob(
        "continual", *tiny_clip_overrides, *SMALL_RUN, "modalities=ir,depth", "augment.views=2"
    )
    assert "2 CPU worker(s), fp32, ZeRO 2" in stdout
    metrics = storage.read_json(f"{output}/metrics.json")
    # The frozen backbone is random here. A model that ignores the order of frames gets 33%.
    assert metrics["train"]["ir+depth"]["top1"] > 60
    evaluation = cli("evaluate", f"{output}/model", f"{bucket}/data/manifest.csv", "--json")[1]
    assert json.loads(evaluation) == metrics["test"]
    # Both sensors use one frozen backbone, and the secret key is in no file.
    assert sum(name.startswith("trunk") for name, _ in storage.list_files(f"{output}/model")) == 1
    text_suffixes = ".log", ".json", ".yaml", ".html"
    text_files = [name for name, _ in storage.list_files(output) if name.endswith(text_suffixes)]
    assert any(name.startswith("logs/") for name in text_files)
    secret = os.environ["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in storage.read_bytes(f"{output}/{name}") for name in text_files)


@pytest.mark.slow
def test_adapt_job_scores_all_test_clips(rayjob, tiny_extractors):
    _, output = rayjob(
        "adapt",
        "backbone.weights=random",
        "backbone.width=16",
        "clip.frames=2",
        "epochs=1",
        "workers=1",
        f"sides.flow.weights={tiny_extractors / 'flow'}",
    )
    assert storage.read_json(f"{output}/metrics.json")["test"]["rgb+flow"]["clips"] == 12


@pytest.mark.slow
def test_concurrent_trials_do_not_deadlock_on_two_cpus(rayjob, tiny_clip_overrides):
    stdout, output = rayjob(
        "search",
        *tiny_clip_overrides,
        "modalities=rgb",
        "epochs=2",
        "augment.views=1",
        "search.trials=2",
    )
    [stage] = storage.read_json(f"{output}/search.json")
    assert [len(trial["history"]) > 0 for trial in stage["trials"]] == [True, True]
    assert stdout.count("] run the frozen backbone on rgb") == 1
