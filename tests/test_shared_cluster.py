"""Several jobs at once on one cluster, and on one cache in S3."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from nodes import local_head, start_process
from recovery import Run, assert_same_results
from support import upload

from cm2ray import storage

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.timeout(1500)]


def submit_run(head, run, command="continual", *overrides):
    result = head("python", f"jobs/{command}.py", *run.arguments, *overrides)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def get_driver_environment(head):
    return head.environment | {"RAY_ADDRESS": f"127.0.0.1:{head.gcs_port}"}


@pytest.mark.parametrize("cpu_count", [2, 6])
def test_concurrent_jobs_give_the_weights_that_they_give_alone(
    demo_manifest, tiny_clip, tmp_path, cpu_count
):
    def create_run(name):
        return Run(demo_manifest, tiny_clip, tmp_path / name, "epochs=3")

    alone, beside_search, *together = map(create_run, ["alone", "beside", "a", "b", "c"])
    with local_head(tmp_path, cpu_count) as head, ThreadPoolExecutor(3) as pool:
        submit_run(head, alone)
        logs = list(pool.map(lambda run: submit_run(head, run), together))
        search = pool.submit(submit_run, head, create_run("search"), "search", "search.trials=3")
        submit_run(head, beside_search)
        search.result()
    print(*logs)
    for run in [*together, beside_search]:
        assert_same_results(run, alone)
    assert re.search(r"Waiting for \d CPU.* In use by Ray job raysubmit_", "".join(logs))
    for log in logs:
        assert re.findall(r"train rgb: epoch (\d), loss", log)[:3] == ["1", "2", "3"]
    [stage] = storage.read_json(f"{tmp_path}/search/search.json")
    assert stage["trials"][0]["history"] == alone.read_history()


def test_queued_job_gives_up_after_wait_seconds(demo_manifest, tiny_clip, tmp_path):
    script = "import ray; ray.init(); ray.get(ray.util.placement_group([{'CPU': 2}]).ready()); "
    command = [sys.executable, "-c", script + "print('reserved', flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with local_head(tmp_path) as head:
        environment = get_driver_environment(head)
        run = Run(demo_manifest, tiny_clip, tmp_path / "a", environment=environment)
        with start_process(command, env=environment, **pipes) as holder:
            assert "reserved\n" in holder.stdout
            with run.start("wait_seconds=5") as driver:
                assert driver.wait_for_exit() == 2
                assert "Waiting for 1 CPU(s). The cluster has 0 of 2 CPU(s) free" in driver.output
                assert "No CPU came free in 5 s" in driver.output


@pytest.mark.parametrize("victim", [None, "holder", "waiter"])
def test_runs_share_an_s3_cache_and_outlive_each_other(
    demo_manifest, tiny_clip, tmp_path, bucket, victim
):
    upload(demo_manifest.parent, f"{bucket}/data")
    with local_head(tmp_path) as head:
        environment = get_driver_environment(head)
        runs = [
            Run(
                f"{bucket}/data/manifest.csv",
                tiny_clip,
                f"{bucket}/{name}",
                environment=environment,
            )
            for name in "ab"
        ]
        cache = f"cache={bucket}/cache"
        with runs[0].start(cache) as first, runs[1].start(cache) as second:
            drivers = [first, second]

            def find_waiter():
                waiters = (d for d in drivers if "another run: train rgb" in d.output)
                return next(waiters, None)

            waiter = first.wait_for(find_waiter)
            [holder] = set(drivers) - {waiter}
            if victim:
                holder.wait_for(lambda: "train rgb: epoch 1," in holder.output)
                {"holder": holder, "waiter": waiter}[victim].kill()
            statuses = sorted(driver.wait_for_exit() for driver in drivers)
            log = first.output + second.output
    print(log)
    assert statuses == ([-9, 0] if victim else [0, 0])
    assert len(re.findall(r"\] store rgb \(\d+ s\)", log)) == 1
    assert len(re.findall(r"\] train rgb \(\d+ s\)", log)) == 1
    finished = [run for run in runs if storage.exists(f"{run.output_directory}/metrics.json")]
    assert len(finished) == (1 if victim else 2)
