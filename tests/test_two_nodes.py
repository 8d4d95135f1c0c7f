"""Two Ray nodes, each with its own network, address and working directory, and no route outside."""

import os
import shutil
import subprocess
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import boto3
import psutil
import pytest
from minio_server import Minio
from nodes import BIN, create_private_environment, start_process
from recovery import STEPS_PER_EPOCH, Run, assert_same_results
from support import require_program, upload, wait_until

from cm2ray import s3

pytestmark = [pytest.mark.cluster, pytest.mark.slow]
HEAD_IP = "10.77.0.1"
WORKER_IP = "10.77.0.2"


def enter_namespace(file):
    os.setns(file, os.CLONE_NEWNET)


def get_cluster_status(environment):
    command = [BIN / "ray", "status"]
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def worker_namespace(as_root):
    """Moves this thread into the head's network namespace, and yields the worker node's name."""
    require_program(shutil.which("ip"), "iproute2")
    head, worker = (f"cm2ray-{os.getpid()}-{name}" for name in ("head", "worker"))
    with ExitStack() as stack:
        for name in (head, worker):
            as_root("ip", "netns", "add", name)
            stack.callback(as_root, "ip", "netns", "delete", name)
        as_root(
            "ip", "-n", head, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", worker
        )
        for name, address in ((head, HEAD_IP), (worker, WORKER_IP)):
            as_root("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                as_root("ip", "-n", name, "link", "set", device, "up")
        stack.callback(enter_namespace, stack.enter_context(open("/proc/thread-self/ns/net")))
        enter_namespace(stack.enter_context(open(f"/run/netns/{head}")))
        yield worker


@pytest.fixture(scope="module")
def cluster(worker_namespace, tmp_path_factory, demo_manifest, tiny_clip):
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "AWS_ENDPOINT_URL", f"http://{HEAD_IP}:9000"
        )
        s3.get_client.cache_clear()
        stack.callback(s3.get_client.cache_clear)
        stack.enter_context(Minio(tmp_path_factory.mktemp("s3"), f"{HEAD_IP}:9000"))
        boto3.client("s3").create_bucket(Bucket="shared")
        upload(demo_manifest.parent, "s3://shared/data")

        home = tmp_path_factory.mktemp("home")
        environment = create_private_environment(home) | {"GLOO_SOCKET_IFNAME": "eth0"}
        ray_start = [BIN / "ray", "start", "--block", "--num-cpus=1", "--disable-usage-stats"]
        head_command = [
            *ray_start,
            "--head",
            "--include-dashboard=false",
            f"--node-ip-address={HEAD_IP}",
        ]
        stack.enter_context(start_process(head_command, env=environment, cwd=home))
        # An empty file system hides all of the tests' directories from the worker node.
        mount_script = 'mount -t tmpfs none "$0" && mkdir "$HOME" && cd "$HOME" && exec "$@"'
        worker_command = [
            "ip",
            "netns",
            "exec",
            worker_namespace,
            "sh",
            "-c",
            mount_script,
            tmp_path_factory.getbasetemp(),
        ]
        worker_command += [
            *ray_start,
            f"--address={HEAD_IP}:6379",
            f"--node-ip-address={WORKER_IP}",
        ]
        node = stack.enter_context(start_process(worker_command, env=environment))
        environment |= {"RAY_ADDRESS": f"{HEAD_IP}:6379"}
        wait_until(lambda: "/2.0 CPU" in get_cluster_status(environment), 120)

        def create_run(output_directory, manifest="s3://shared/data/manifest.csv"):
            return Run(
                manifest,
                tiny_clip,
                output_directory,
                "workers=2",
                "zero=2",
                "epochs=3",
                environment=environment,
            )

        yield SimpleNamespace(create_run=create_run, worker_node=psutil.Process(node.pid))


def get_error_message(run, *overrides):
    with run.start(*overrides) as driver:
        assert driver.wait_for_exit() == 2, driver.output
        return driver.output.splitlines()[-1]


def test_run_fails_when_a_node_cannot_read_the_output_directory(cluster, tmp_path):
    run = cluster.create_run(tmp_path)
    assert f"output: the node {WORKER_IP} cannot read" in get_error_message(run)


def test_run_fails_when_a_node_cannot_read_the_clips(cluster, demo_manifest):
    run = cluster.create_run("s3://shared/a", demo_manifest)
    assert "manifest, row 2, rgb: the node" in get_error_message(run)


def test_run_fails_when_no_node_has_a_gpu(cluster):
    run = cluster.create_run("s3://shared/a")
    assert "GPU" in get_error_message(run, "device=gpu", "wait_seconds=5")


def test_run_uses_both_nodes_and_completes_after_one_is_killed(cluster):
    reference_run = cluster.create_run("s3://shared/reference")
    reference_run.run_to_completion()
    assert f"ip={WORKER_IP}" in reference_run.read_last_log()

    run = cluster.create_run("s3://shared/interrupted")
    with run.start() as driver:
        driver.wait_for(lambda: run.get_checkpoint_step() > STEPS_PER_EPOCH + 2)
        processes = [cluster.worker_node, *cluster.worker_node.children(recursive=True)]
        assert any("RayTrainWorker" in " ".join(process.cmdline()) for process in processes)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert driver.wait_for_exit() == 0, driver.output
        assert "A worker failed" in driver.output
    assert_same_results(run, reference_run)
