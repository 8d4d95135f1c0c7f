"""A complete small stage on synthetic clips, for tests of the loop and its engines."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from support import randomize
from torch import nn

from cm2ray.data.batches import BatchPlan, BatchSource, Column
from cm2ray.networks.adapted import AdaptedSwin
from cm2ray.networks.compact import CompactEncoder
from cm2ray.networks.convnets import ConvNet, GroupBatchNorm
from cm2ray.networks.plugin_settings import (
    AdaptedSpec,
    AdapterSettings,
    PrefixSettings,
    SideSpec,
    SwinArchitecture,
)
from cm2ray.networks.sensor import Sensor, VideoBackbone, build_trunk
from cm2ray.networks.settings import (
    Architecture,
    CompactArchitecture,
    ConvArchitecture,
    EncoderSpec,
    Regularization,
)
from cm2ray.networks.swin import VideoSwin
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.signals.recordings import ClipRef
from cm2ray.training.checkpoints import Checkpoints
from cm2ray.training.cm2net import LearnedLabels, Prompt, Stage
from cm2ray.training.cm3t import AdaptStage
from cm2ray.training.loop import run_training_loop
from cm2ray.training.loss_settings import Objective
from cm2ray.training.prefetch import prefetch_batches
from cm2ray.training.settings import TrainSettings

ARCHITECTURE = Architecture(16, 2, 2, 4, 8, global_blocks=1, local_units=1, local_width=8)
SPEC = EncoderSpec(ARCHITECTURE, 3, kept_patches=2, motion_readout=True, embedding_width=8)
SETTINGS = TrainSettings(batch_size=10, group_size=5, lr=1e-3, new_lr=2e-3, max_grad_norm=1)
# No count divides evenly, among steps, groups or two workers.
PLAN = BatchPlan(num_train=19, num_val=7, batch_size=10, group_size=5, epochs=3, seed=0)


@dataclass(frozen=True)
class RandomReader:
    shape: tuple
    dtype: np.dtype

    def read_view(self, ref, view_index=0):
        return self.read_random_view(ref, 0, 0)

    def read_random_view(self, ref, seed, draw_index):
        values = np.random.default_rng([ref.seed, seed, draw_index]).random(self.shape)
        return (values * (255 if self.dtype == np.uint8 else 1)).astype(self.dtype)


def build_source():
    refs = [ClipRef(number, str(number)) for number in range(26)]
    frames = RandomReader((3, 8, 8, 3), np.dtype(np.uint8))
    vectors = RandomReader((6,), np.dtype(np.float32))
    columns = {
        "input": Column(frames, refs),
        "prompt0": Column(vectors, [ref if ref.seed % 4 else None for ref in refs]),
        "prompt1": Column(frames, refs[::-1]),
    }
    # Every fifth training clip has no label, and learns from the teacher.
    targets = np.array([-1 if n < 19 and n % 5 == 0 else n % 3 for n in range(26)])
    teacher = np.random.default_rng(0).random((26, 3), np.float32)
    return BatchSource(PLAN, columns, {"target": targets, "teacher": teacher})


def build_stage(dropout=0.0, activation_checkpointing=False):
    torch.manual_seed(0)

    def build_sensor(drop_probability):
        weights = randomize(UniFormerV2(ARCHITECTURE)).state_dict()
        regularization = Regularization(*[drop_probability] * 4)
        return Sensor(SPEC, VideoBackbone(SPEC, weights, regularization), drop_probability)

    prompts = [Prompt(6, 16), Prompt(16, 16)]
    prompts[1].earlier = build_sensor(0.5).requires_grad_(False).eval()
    student = build_sensor(dropout)
    student.trunk.backbone.activation_checkpointing = activation_checkpointing
    labels = LearnedLabels(torch.randn(3, 6), 8, center=True)
    return Stage(student, labels, prompts, Objective(0.5, 0.5, (0.3, 0.2), 0.7))


def build_convolutional_stage(activation_checkpointing=False):
    """An X3D reduced to its stem and head."""
    torch.manual_seed(0)
    spec = EncoderSpec(ConvArchitecture("x3d"), 3, None, motion_readout=False, embedding_width=8)
    video_backbone = VideoBackbone(spec, ConvNet(spec.architecture).state_dict())
    network = video_backbone.backbone
    network.blocks = nn.ModuleList([network.blocks[0], nn.ReLU(), network.blocks[-1]])
    network.blocks[-1].pool.pre_conv = nn.Conv3d(24, 432, 1, bias=False)
    network._batch_norms = [
        layer for layer in network.modules() if isinstance(layer, GroupBatchNorm)
    ]
    network.activation_checkpointing = activation_checkpointing
    return Stage(
        Sensor(spec, video_backbone),
        LearnedLabels(torch.randn(3, 6), 8, True),
        [],
        Objective(0.5, 0.5),
    )


def build_compact_stage():
    torch.manual_seed(0)
    spec = EncoderSpec(CompactArchitecture(24), 3, None, motion_readout=False, embedding_width=8)
    trunk = build_trunk(spec, CompactEncoder(spec.architecture).state_dict())
    labels = LearnedLabels(torch.randn(3, 6), 8, center=True)
    return Stage(Sensor(spec, trunk), labels, [], Objective(0.5, 0.5))


class TrainingInterrupted(Exception):
    pass


class TrainResult(NamedTuple):
    history: list
    weights: dict


def train_stage(
    engine,
    directory,
    rank=0,
    num_workers=1,
    stop_after_epoch=None,
    stop_after_step=None,
    on_metrics=lambda metrics: None,
):
    """The history and the final weights, or ``None`` if the run was interrupted."""
    batches = build_adapt_source() if isinstance(engine.module, AdaptStage) else build_source()

    def stream_batches(start):
        arrays = (batches.load_batch([p], rank, num_workers) for p in range(start, PLAN.num_groups))
        return prefetch_batches(arrays, engine.device, {})

    def on_epoch(train_state):
        if len(train_state.history) == stop_after_epoch:
            raise TrainingInterrupted

    def on_step(train_state):
        if train_state.step == stop_after_step:
            raise TrainingInterrupted

    try:
        train_state = run_training_loop(
            engine,
            PLAN,
            stream_batches,
            Checkpoints(str(directory), 0),
            on_step,
            on_epoch,
            on_metrics,
        )
    except TrainingInterrupted:
        return None
    state = [*engine.gather_weights(), *engine.get_running_statistics()]
    return TrainResult(train_state.history, {name: value.clone() for name, value in state})


SWIN = SwinArchitecture(16, (2, 2, 2, 2), (1, 2, 2, 4), (2, 2, 2))
SIDE = SideSpec(steps=4, width=6, stages=(1, 2, 3, 4), kernel="performer", late_fusion=True)


def build_adapted_swin(sides=(SIDE, SIDE), prefix=True, outputs=3):
    torch.manual_seed(0)
    spec = AdaptedSpec(SWIN, AdapterSettings(), PrefixSettings(16) if prefix else None, outputs)
    return AdaptedSwin(spec, sides, VideoSwin(SWIN).state_dict())


def build_adapt_stage(activation_checkpointing=False):
    network = build_adapted_swin([replace(SIDE, stages=(1, 4)), replace(SIDE, stages=(1,))])
    network.trunk.activation_checkpointing = activation_checkpointing
    return AdaptStage(randomize(network), "single_label", [3])


def build_adapt_source():
    refs = [ClipRef(number, str(number)) for number in range(26)]
    frames = RandomReader((4, 12, 12, 3), np.dtype(np.uint8))
    vectors = RandomReader((4, 6), np.dtype(np.float32))
    columns = {
        "input": Column(frames, refs),
        "side0": Column(vectors, [ref if ref.seed % 4 else None for ref in refs]),
        "side1": Column(vectors, [ref if ref.seed % 2 else None for ref in refs[::-1]]),
    }
    return BatchSource(PLAN, columns, {"target": np.arange(26)[:, None] % 3})
