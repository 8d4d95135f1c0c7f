"""What step metrics and both trackers add to a training step.

The network is about as small as the demo's, which is the worst case for a fixed cost. One epoch
without them alternates with one epoch with them. The MLflow server runs on the same machine.
"""

import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from itertools import count
from pathlib import Path

import torch

from cm2ray.networks.sensor import Sensor, VideoBackbone
from cm2ray.networks.settings import Architecture, EncoderSpec
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.tracking.registry import create_tracker
from cm2ray.tracking.session import RunDescription, TrackingSession, open_session
from cm2ray.training.cm2net import LearnedLabels, Prompt, Stage
from cm2ray.training.engine import Batch, Engine
from cm2ray.training.loss_settings import Objective
from cm2ray.training.monitor import StepMetrics, StepMonitor
from cm2ray.training.settings import TrainSettings
from cm2ray.training.step_log import StepLog

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from mlflow_server import run_mlflow_server
from support import find_free_port

CLIPS = 16
CLASSES = 8
WIDTH = 64
STEPS_PER_EPOCH = 50
ROUNDS = 20
TITLE = "train ir"


def build_engine() -> Engine:
    spec = EncoderSpec(Architecture(WIDTH, 2, 2, 8, 32, global_blocks=1), 8, None, True)
    sensor = Sensor(spec, VideoBackbone(spec, UniFormerV2(spec.architecture).state_dict()))
    labels = LearnedLabels(torch.randn(CLASSES, WIDTH), spec.embedding_width, True)
    stage = Stage(sensor, labels, [Prompt(WIDTH, WIDTH)], Objective(0.5, 1, (0.25,)))
    return Engine(stage, TrainSettings())


def generate_batch() -> Batch:
    return {
        "input": torch.randint(256, (CLIPS, 8, 32, 32, 3), dtype=torch.uint8),
        "input_present": torch.ones(CLIPS, dtype=torch.bool),
        "prompt0": torch.randn(CLIPS, WIDTH),
        "prompt0_present": torch.ones(CLIPS, dtype=torch.bool),
        "target": torch.randint(CLASSES, (CLIPS,)),
    }


def time_epochs(session: TrackingSession, step_log: StepLog) -> list[dict[str, float]]:
    """The seconds of each side in each round. The side that goes first alternates."""
    engine = build_engine()
    batch = generate_batch()
    epochs = count(1)
    steps = count(1)

    def log_metrics(metrics: StepMetrics) -> None:
        step_log.add_metrics(metrics)
        session.log_report(TITLE, metrics, is_epoch=False)

    monitor = StepMonitor(engine, CLIPS, log_metrics)

    def run_plain_epoch() -> None:
        for _ in range(STEPS_PER_EPOCH):
            engine.step([batch])

    def run_tracked_epoch() -> None:
        epoch = next(epochs)
        # The epoch's report comes first, so that this side pays for sending it in the background.
        session.log_report(TITLE, {"epoch": epoch, "loss": 1.0}, is_epoch=True)
        for index in range(1, STEPS_PER_EPOCH + 1):
            ends_epoch = index == STEPS_PER_EPOCH
            monitor.run_step([batch], 1.0, epoch=epoch, step=next(steps), ends_epoch=ends_epoch)
        monitor.flush()
        step_log.flush()

    sides = [("plain", run_plain_epoch), ("tracked", run_tracked_epoch)]
    rounds = []
    for _ in range(1 + ROUNDS):
        seconds = {}
        for name, run_epoch in sides:
            start_time = time.perf_counter()
            run_epoch()
            seconds[name] = time.perf_counter() - start_time
        rounds.append(seconds)
        sides.reverse()
    # The first round includes the trackers' start.
    return rounds[1:]


def benchmark_tracking() -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as directory,
        run_mlflow_server(directory, find_free_port()) as uri,
    ):
        os.environ.update(MLFLOW_TRACKING_URI=uri, WANDB_MODE="offline", WANDB_DIR=directory)
        trackers = {name: create_tracker(name) for name in ("mlflow", "wandb")}
        description = RunDescription(directory, "benchmark", {}, {}, {})
        with (
            open_session(description, trackers, print) as session,
            closing(StepLog(directory, f"{directory}/curves")) as step_log,
        ):
            session.start_stage(TITLE, "key")
            rounds = time_epochs(session, step_log)
    ratios = [seconds["tracked"] / seconds["plain"] for seconds in rounds]
    lower_quartile, median, upper_quartile = statistics.quantiles(ratios)
    plain_seconds = statistics.median(seconds["plain"] for seconds in rounds)
    return {
        "untracked_step_milliseconds": 1000 * plain_seconds / STEPS_PER_EPOCH,
        "tracked_step_ratio": median,
        "tracked_step_ratio_lower_quartile": lower_quartile,
        "tracked_step_ratio_upper_quartile": upper_quartile,
    }
