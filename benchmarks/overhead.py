"""A step through Ray Train, Ray Data and DeepSpeed, against the same step in a plain loop.

A machine's speed can drift by more than the difference. So both run concurrently in time slices of
half a second, during which the other's processes are suspended.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import psutil
import torch
from reading import store_clips, write_long_recording
from rich.console import Console

from cm2ray import storage
from cm2ray.data.batches import BatchPlan, BatchSource
from cm2ray.networks.sensor import Sensor, VideoBackbone
from cm2ray.networks.settings import Architecture, EncoderSpec
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.processors import THREAD_VARIABLES
from cm2ray.runtime.cluster import WORKER_DEFAULTS
from cm2ray.runtime.interface import RuntimeSettings
from cm2ray.runtime.log import log_to_directory
from cm2ray.runtime.ray_runtime import RayRuntime
from cm2ray.training.cm2net import LearnedLabels, Stage
from cm2ray.training.engine import Engine
from cm2ray.training.job import ModuleBuilder, TrainingJob, TrainingSpec
from cm2ray.training.loss_settings import Objective
from cm2ray.training.prefetch import prefetch_batches
from cm2ray.training.settings import TrainSettings

BATCH_SIZE = 2
STEP_COUNT = 13
# The first steps are slow in both loops, because they allocate memory.
WARMUP_STEPS = 3
TIME_SLICE_SECONDS = 0.5
RECORD_FILE = "record.json"
STOP_FILE = "stop"
RUNTIME_SETTINGS = RuntimeSettings(
    workers=None,
    zero=0,
    device="cpu",
    precision="auto",
    compile="auto",
    decode="auto",
    checkpoint_seconds=300,
    wait_seconds=900,
    group_size=BATCH_SIZE,
)


def create_timed_builder() -> ModuleBuilder:
    """The class is local so that Ray pickles it by value: workers cannot import this file."""

    @dataclass
    class TimedBuilder:
        start_times: list[float] = field(default_factory=list)

        def build_module(self, weights: object) -> Stage:
            torch.set_num_threads(os.cpu_count())
            spec = EncoderSpec(Architecture(), 8, 49, motion_readout=True)
            sensor = Sensor(spec, VideoBackbone(spec, UniFormerV2(spec.architecture).state_dict()))
            labels = LearnedLabels(torch.randn(34, 512), 256, True)
            stage = Stage(sensor, labels, [], Objective(0.5, 1))
            stage.register_forward_pre_hook(lambda *_: self.start_times.append(time.perf_counter()))
            return stage

        def export_weights(self, trained: object, weights: object) -> dict[str, object]:
            return {"start_times": self.start_times}

    return TimedBuilder()


def run_plain_loop(source: BatchSource, directory: str) -> list[float]:
    """Repeat one in-memory batch until the stop file exists. Returns each step's start time."""
    builder = create_timed_builder()
    engine = Engine(builder.build_module(None), TrainSettings())
    arrays = source.load_batch([0], rank=0, worker_count=1)
    batches = list(prefetch_batches(iter([arrays]), engine.device, {}))
    while not Path(directory, STOP_FILE).exists():
        engine.step(batches)
    return [*builder.start_times, time.perf_counter()]


def run_ray_loop(source: BatchSource, directory: str) -> list[float]:
    """Train one epoch on Ray. Returns each step's start time."""
    job = TrainingJob(
        TrainingSpec(create_timed_builder(), source, TrainSettings()),
        title="step",
        directory=f"{directory}/stage",
        record_uri=f"{directory}/{RECORD_FILE}",
        weights_directory=f"{directory}/weights",
        curves_directory=f"{directory}/curves",
    )
    runtime = RayRuntime(RUNTIME_SETTINGS, Console(quiet=True), {}, f"{directory}/ray")
    with log_to_directory(f"{directory}/logs"), runtime:
        runtime.run_training_jobs([job], lambda: None, lambda report: None)
    return storage.read_json(job.record_uri)["start_times"]


def alternate_process_trees(
    roots: Sequence[psutil.Process], is_finished: Callable[[], bool]
) -> None:
    """Suspend each of two process trees in turn, so that only the other one runs."""

    def apply_to_tree(
        action: Callable[[psutil.Process], None], tree: Sequence[psutil.Process]
    ) -> None:
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                action(process)

    while not is_finished():
        trees = [[root, *root.children(recursive=True)] for root in roots]
        for tree in trees:
            try:
                apply_to_tree(psutil.Process.suspend, tree)
                time.sleep(TIME_SLICE_SECONDS)
            finally:
                apply_to_tree(psutil.Process.resume, tree)


def build_batch_source(directory: str) -> BatchSource:
    clip_count = STEP_COUNT * BATCH_SIZE
    source = store_clips(write_long_recording(directory)[:clip_count], f"{directory}/clips")
    plan = BatchPlan(clip_count, 0, BATCH_SIZE, BATCH_SIZE, epochs=1, seed=0)
    return replace(source, plan=plan, values={"target": np.arange(clip_count)})


def benchmark_overhead() -> dict[str, float]:
    """The plain loop's steps per step on Ray, for B/16 with changed tokens on all cores."""
    # The plain loop gets the same memory settings as Ray's workers, but its threads may spin.
    os.environ |= {k: v for k, v in WORKER_DEFAULTS.items() if k not in THREAD_VARIABLES}
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, context) as ray_pool,
        ProcessPoolExecutor(1, context) as plain_pool,
    ):
        source = build_batch_source(directory)
        roots = [psutil.Process(pool.submit(os.getpid).result()) for pool in (ray_pool, plain_pool)]
        ray_future = ray_pool.submit(run_ray_loop, source, directory)
        plain_future = plain_pool.submit(run_plain_loop, source, directory)
        record_path = Path(directory, RECORD_FILE)
        try:
            alternate_process_trees(roots, lambda: record_path.exists() or ray_future.done())
        finally:
            Path(directory, STOP_FILE).touch()
        ray_times = ray_future.result()[WARMUP_STEPS:]
        plain_times = plain_future.result()
    interval = [ray_times[0], ray_times[-1]]
    first_step, last_step = np.interp(interval, plain_times, range(len(plain_times)))
    assert first_step >= WARMUP_STEPS, "the plain loop had not finished its warm-up"
    return {"ray_step": (last_step - first_step) / (len(ray_times) - 1)}
