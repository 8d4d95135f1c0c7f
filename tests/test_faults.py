"""Real processes under injected faults, on a real S3 server. Dropout and augmentation are on."""

import ipaddress
import os
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import ray
import torch
from background_job import BackgroundJob
from recovery import STEPS_PER_EPOCH, Run, assert_same_results
from rich.console import Console
from support import wait_until

from cm2ray import storage
from cm2ray.config import load_settings
from cm2ray.errors import UserError
from cm2ray.model.serialization import read_metadata
from cm2ray.pipeline.runtimes import build_runtime_settings
from cm2ray.runtime.cluster import connect_to_cluster
from cm2ray.runtime.cluster_inspection import inspect_cluster
from cm2ray.runtime.ray_runtime import RayRuntime

pytestmark = pytest.mark.cluster
# Every run here writes to a directory whose name is not valid in a URI.
OUTPUT_NAME = "été #1 100%25"
# When memory runs out, Ray kills these along with the worker.
AUXILIARY_ACTORS = "PlacementGroupCleaner", "SynchronizationActor", "DatasetManager", "Autoscaling"


@pytest.fixture(scope="module")
def reference_run(demo_manifest, tiny_clip, tmp_path_factory):
    """A complete run on disk, with the sockets that it listened on and its workers' variables."""
    run = Run(demo_manifest, tiny_clip, tmp_path_factory.mktemp("reference_run") / OUTPUT_NAME)
    with run.start() as driver:
        driver.wait_for(run.get_checkpoint_step)
        run.listening_addresses = list_listening_addresses(driver)
        run.worker_environment = read_raylet_environment(driver)
        assert driver.wait_for_exit() == 0, driver.output
    return run


@pytest.fixture
def temporary_directory():
    """A TMPDIR that is short enough for the paths of Ray's Unix sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory)


@pytest.fixture
def run(demo_manifest, tiny_clip, bucket):
    return Run(demo_manifest, tiny_clip, f"{bucket}/{OUTPUT_NAME}")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def find_processes(driver, name):
    """The driver's descendants whose command line contains ``name``."""
    matches = []
    for process in driver.collect_descendants():
        with suppress(psutil.Error):
            if name in " ".join(process.cmdline()):
                matches.append(process)
    return matches


def list_listening_addresses(driver):
    addresses = set()
    for process in (psutil.Process(driver.process.pid), *driver.collect_descendants()):
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN:
                    addresses.add((connection.laddr.ip, process.name()))
    return addresses


def read_raylet_environment(driver):
    """Every worker inherits it."""
    processes = filter(is_alive, driver.collect_descendants())
    raylet = next(process for process in processes if process.name() == "raylet")
    return raylet.environ()


def list_leftover_directories(directory):
    return [*directory.glob("cm2ray-*"), *directory.glob("ray/session_2*")]


def test_embedded_cluster_listens_only_on_loopback_during_training(reference_run):
    addresses = reference_run.listening_addresses
    assert any("RayTrain" in name for _, name in addresses)
    assert [pair for pair in addresses if not ipaddress.ip_address(pair[0]).is_loopback] == []
    assert reference_run.worker_environment["NCCL_SOCKET_IFNAME"] == "lo"


def test_output_path_is_not_parsed_as_uri(reference_run):
    assert os.listdir(Path(reference_run.output_directory).parent) == [OUTPUT_NAME]
    assert storage.exists(f"{reference_run.output_directory}/metrics.json")


@pytest.mark.slow
def test_search_accepts_output_path_with_uri_syntax(demo_manifest, tiny_clip, directory):
    run = Run(demo_manifest, tiny_clip, f"{directory}/{OUTPUT_NAME}", "epochs=1", "search.trials=1")
    with BackgroundJob("search", *run.arguments) as driver:
        assert driver.wait_for_exit() == 0, driver.output
    assert {name.partition("/")[0] for name, _ in storage.list_files(directory)} == {OUTPUT_NAME}


@pytest.mark.parametrize(
    ("phase", "signals_process_group"),
    [
        ("startup", False),
        pytest.param("training", False, marks=pytest.mark.slow),
        pytest.param("startup", True, marks=pytest.mark.slow),
        pytest.param("training", True, marks=pytest.mark.slow),
    ],
)
def test_sigterm_exits_with_143_and_cleans_up(
    run, temporary_directory, phase, signals_process_group
):
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    with run.start(environment=environment, patch="import os; os.setsid()") as driver:
        if phase == "startup":
            driver.wait_for(lambda: find_processes(driver, "gcs_server"))
        else:
            driver.wait_for(lambda: run.get_checkpoint_step() > 2)
        assert list_leftover_directories(temporary_directory)
        processes = driver.collect_descendants()
        send_signal = os.killpg if signals_process_group else os.kill
        send_signal(driver.process.pid, signal.SIGTERM)
        assert driver.wait_for_exit() == 143, driver.output
        assert "Traceback" not in driver.output and "SIGTERM" not in driver.output
        wait_until(lambda: not any(map(is_alive, processes)))
    assert list_leftover_directories(temporary_directory) == []
    assert not storage.exists(f"{run.output_directory}/.lock")


def test_workers_stay_warm_and_release_their_cpus_whenever_they_are_closed(tmp_path):
    settings = build_runtime_settings(load_settings("demo", {}))
    with RayRuntime(settings, Console(quiet=True), {}, str(tmp_path)) as runtime:
        cpu_count = runtime.hardware.cpu_count
        runtime.prepare_workers()
        wait_until(lambda: ray.available_resources().get("CPU", 0) < cpu_count)
        runtime.release_workers()
        wait_until(lambda: ray.available_resources().get("CPU") == cpu_count, 10)
        first, second = (runtime.workers.run_task(runtime.hardware, os.getpid) for _ in range(2))
        assert first == second != [os.getpid()]


def test_gpu_that_torch_cannot_use_is_not_requested(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    settings = build_runtime_settings(load_settings("demo", {}))
    with connect_to_cluster():
        hardware = inspect_cluster(settings, {}, 1, may_grow=False)
        assert (hardware.gpu_count, hardware.uses_gpu, hardware.precision) == (1, False, "fp32")
        with pytest.raises(UserError, match="torch cannot use"):
            inspect_cluster(replace(settings, device="gpu"), {}, 1, may_grow=False)


def test_run_resumes_after_killed_worker_killed_driver_and_truncated_checkpoint(run, reference_run):
    with run.start() as driver:
        driver.wait_for(lambda: run.get_checkpoint_step() > 2)
        [worker] = find_processes(driver, "RayTrainWorker")
        actors = [actor for name in AUXILIARY_ACTORS for actor in find_processes(driver, name)]
        for process in [*actors, worker]:
            process.kill()
        with run.start() as second_driver:
            assert second_driver.wait_for_exit() == 2
            assert "output: another run is using" in second_driver.output
        driver.wait_for(lambda: run.get_checkpoint_step() > 2 * STEPS_PER_EPOCH + 2)
        assert driver.output.count("A worker failed") == 1
        workers = find_processes(driver, "RayTrainWorker")
        driver.kill()
        wait_until(lambda: not any(map(is_alive, workers)))
    assert len(run.list_checkpoints()) <= 4
    newest_checkpoint = run.list_checkpoints()[-1]
    storage.write_bytes(newest_checkpoint, storage.read_bytes(newest_checkpoint)[:5000])
    assert not storage.exists(f"{run.output_directory}/metrics.json")
    run.run_to_completion()
    assert_same_results(run, reference_run)
    assert "epoch 1," not in run.read_last_log()


@pytest.mark.slow
def test_run_resumes_after_driver_is_killed_while_storing_and_publishing(run, reference_run):
    with run.start() as driver:
        driver.wait_for(lambda: any(storage.list_files(f"{run.output_directory}/cache/clips")))
        driver.kill()
        assert "] store rgb" not in driver.output
    patch = """
import os
from cm2ray import storage
def copy_then_kill(source, target, copy=storage.copy):
    copy(source, target)
    if "/model/" in target:
        os.kill(os.getpid(), 9)
storage.copy = copy_then_kill
"""
    with run.start(patch=patch) as driver:
        driver.wait_for(run.get_checkpoint_step)
        driver.collect_descendants()
        assert driver.wait_for_exit() == -signal.SIGKILL
    assert any(storage.list_files(f"{run.output_directory}/model"))
    with pytest.raises(UserError, match="is not a model directory"):
        read_metadata(f"{run.output_directory}/model")
    assert not storage.exists(f"{run.output_directory}/metrics.json")
    run.run_to_completion()
    assert_same_results(run, reference_run)


@pytest.mark.slow
def test_run_exits_with_130_and_resumes_after_sigint(run, reference_run):
    with run.start() as driver:
        driver.wait_for(lambda: run.get_checkpoint_step() > STEPS_PER_EPOCH + 2)
        assert driver.kill(signal.SIGINT) == 130
        assert "Traceback" not in driver.output
        wait_until(lambda: not any(map(is_alive, driver.collect_descendants())))
    assert not storage.exists(f"{run.output_directory}/.lock")
    run.run_to_completion()
    assert_same_results(run, reference_run)


@pytest.mark.slow
def test_run_completes_despite_s3_outage_of_20_seconds(run, reference_run, s3_server):
    with run.start() as driver:
        driver.wait_for(lambda: run.get_checkpoint_step() > STEPS_PER_EPOCH + 2)
        s3_server.stop()
        time.sleep(20)
        s3_server.start()
        assert driver.wait_for_exit() == 0, driver.output
    assert_same_results(run, reference_run)


@pytest.mark.slow
def test_run_reports_full_disk_and_resumes(
    demo_manifest, tiny_clip, tmp_path, reference_run, as_root
):
    run = Run(demo_manifest, tiny_clip, tmp_path / "out")
    as_root("mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", tmp_path)
    try:
        with run.start() as driver:
            driver.wait_for(lambda: run.get_checkpoint_step() > STEPS_PER_EPOCH + 2)
            with suppress(OSError), open(tmp_path / "filler", "wb", 0) as filler:
                while driver.process.poll() is None:
                    with suppress(OSError):
                        filler.write(bytes(2**22))
                    time.sleep(0.01)
            assert driver.wait_for_exit() == 2
            assert "No space left" in driver.output and "Traceback" not in driver.output
            assert run.output_directory in driver.output.splitlines()[-1]
        (tmp_path / "filler").unlink()
        run.run_to_completion()
        assert_same_results(run, reference_run)
    finally:
        as_root("umount", "--lazy", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("first_count", "second_count"), [(2, 1), (1, 2)])
def test_run_resumes_with_different_worker_count(
    demo_manifest, tiny_clip, tmp_path, first_count, second_count
):
    """Without dropout, whose masks depend on the worker, the runs differ only by rounding."""
    overrides = "encoder.dropout={readout: 0, global_mlp: 0}", "epochs=3", "zero=2"
    uninterrupted = Run(demo_manifest, tiny_clip, tmp_path / "uninterrupted", *overrides)
    run = Run(demo_manifest, tiny_clip, tmp_path / "interrupted", *overrides)
    with run.start(f"workers={first_count}") as driver:
        driver.wait_for(lambda: run.get_checkpoint_step() > STEPS_PER_EPOCH + 2)
        driver.kill(signal.SIGINT)
    run.run_to_completion(f"workers={second_count}")
    assert "epoch 1," not in run.read_last_log()
    uninterrupted.run_to_completion()
    for actual, expected in zip(run.read_history(), uninterrupted.read_history(), strict=True):
        assert actual == pytest.approx(expected, abs=1e-3)


def test_run_fails_when_cluster_has_too_few_gpus(run):
    with run.start("device=gpu", "workers=64") as driver:
        assert driver.wait_for_exit() == 2
        assert "64 worker(s), but the cluster has at most" in driver.output
