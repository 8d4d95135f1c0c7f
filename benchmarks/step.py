"""Training steps of both methods against their baselines: python benchmarks/step.py [NAME ...]

The script uses random weights and frames, needs only torch, torchvision and einops, and uses a GPU
if one is available. The baseline and cm2ray always train in the same precision: first float32, then
bf16 if the device has instructions for it. --fp32 or --bf16 selects one. The keys of bf16 results
end in _bf16. On a GPU both sides are compiled, which needs a C compiler; --eager compiles neither.
"""

import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

sys.path.insert(0, str(Path(__file__).parent.parent))

import paper

from cm2ray.networks.adapted import AdaptedSwin
from cm2ray.networks.bfloat16 import has_bf16_instructions
from cm2ray.networks.float32 import use_ieee_float32
from cm2ray.networks.plugin_settings import (
    AdaptedSpec,
    AdapterSettings,
    PrefixSettings,
    SideSpec,
    SwinArchitecture,
)
from cm2ray.networks.sensor import Sensor, VideoBackbone
from cm2ray.networks.settings import Architecture, EncoderSpec
from cm2ray.networks.swin import VideoSwin
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.training.cm2net import FixedLabels, LearnedLabels, Prompt, Stage
from cm2ray.training.cm3t import AdaptStage
from cm2ray.training.engine import Engine, compile_networks
from cm2ray.training.loss_settings import Objective
from cm2ray.training.settings import Precision, TrainSettings

GPU = torch.cuda.is_available()
COMPILE = GPU and "--eager" not in sys.argv
DEVICE = "cuda" if GPU else "cpu"
KEY_SUFFIXES: dict[Precision, str] = {"fp32": "", "bf16": "_bf16"}
CLIPS = 32 if GPU else 2
SWIN_CLIPS = 4 if GPU else 1
STEPS = 10 if GPU else 1
WARMUP_STEPS = 3 if GPU else 1
CLASSES = 34
EPOCHS = 100
ROUNDS = 3
# For each clip: 4 stored views for each of 2 prompting sensors, and for each of the 3 sensors the
# readout's statistics and the final scores. All are forward passes in float32.
ONE_OFF_PASSES = 4 * 2 + 3 * 2


def select_precisions() -> list[Precision]:
    requested_precisions = [name for name in KEY_SUFFIXES if f"--{name}" in sys.argv]
    if requested_precisions:
        return requested_precisions
    return ["fp32", "bf16"] if has_bf16_instructions(torch.device(DEVICE).type) else ["fp32"]


def measure_each_precision(measure: Callable[[Precision], dict[str, float]]) -> dict[str, float]:
    results = {}
    for precision in select_precisions():
        for key, value in run_in_new_process(measure, precision).items():
            results[key + KEY_SUFFIXES[precision]] = value
    return results


def time_interleaved_steps(
    steps: Sequence[Callable[[], object]], rounds: int = ROUNDS
) -> list[list[float]]:
    """Each step's seconds in each round. Steps are interleaved, since a machine's speed drifts."""

    def time_step(step: Callable[[], object], count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(count):
            step()
        torch.get_device_module(DEVICE).synchronize()
        return (time.perf_counter() - start_time) / count

    for step in steps:
        time_step(step, WARMUP_STEPS)
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    return [[time_step(step, STEPS) for step in steps] for _ in range(rounds)]


def generate_frames(*shape: int) -> torch.Tensor:
    return torch.randint(256, (*shape, 224, 224, 3), dtype=torch.uint8)


def build_baseline_step(
    model: torch.nn.Module, compute_loss: Callable[..., torch.Tensor], precision: Precision
) -> Callable:
    if COMPILE:
        compile_networks(model)
    trainable = [p for p in model.to(DEVICE).parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-5, fused=True)

    def run_step(*batch: torch.Tensor) -> None:
        with torch.autocast(DEVICE, torch.bfloat16, precision == "bf16"):
            loss = compute_loss(*(part.to(DEVICE, non_blocking=True) for part in batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def build_cm2ray_step(
    stage: torch.nn.Module, batch: dict[str, torch.Tensor], precision: Precision
) -> Callable:
    if COMPILE:
        compile_networks(stage)
    engine = Engine(stage, TrainSettings(), precision=precision, device=DEVICE)
    for name in set(batch) - {"target"}:
        batch[f"{name}_present"] = torch.ones(len(batch[name]), dtype=bool)
    if GPU:
        batch = {name: tensor.pin_memory() for name, tensor in batch.items()}

    def run_step() -> None:
        engine.step(
            [{name: tensor.to(DEVICE, non_blocking=True) for name, tensor in batch.items()}]
        )

    return run_step


def build_paper_steps(precision: Precision) -> Callable:
    """One step of each of the three stages."""
    model = paper.Stage(CLASSES)
    batches = []
    step = build_baseline_step(model, model, precision)
    for count in (1, 2, 3):
        data = TensorDataset(
            torch.randint(CLASSES, (CLIPS,)), *(generate_frames(CLIPS, 8) for _ in range(count))
        )
        # Collated beforehand, as a DataLoader's workers would have it ready.
        batches += DataLoader(data, CLIPS, pin_memory=GPU)
    return lambda: [step(*batch) for batch in batches]


def build_sensor(kept_patches: int | None) -> Sensor:
    spec = EncoderSpec(Architecture(), 8, kept_patches, motion_readout=True)
    return Sensor(spec, VideoBackbone(spec, UniFormerV2(spec.architecture).state_dict()))


def build_stage(sensor: Sensor, num_prompts: int) -> Stage:
    labels = FixedLabels(F.normalize(torch.randn(CLASSES, 256)))
    if not num_prompts:
        labels = LearnedLabels(torch.randn(CLASSES, 512), 256, True)
    prompts = [Prompt(768, 768) for _ in range(num_prompts)]
    return Stage(sensor, labels, prompts, Objective(0.5, 1, (0.25,) * num_prompts))


def build_cm2net_steps(kept_patches: int | None, precision: Precision) -> tuple[Callable, Callable]:
    """A step of the third stage, which is the most expensive, and a frozen pass."""
    batch = {"input": generate_frames(CLIPS, 8), "target": torch.randint(CLASSES, (CLIPS,))}
    batch |= {f"prompt{number}": torch.randn(CLIPS, 768) for number in range(2)}
    frozen = build_sensor(kept_patches).to(DEVICE).eval().requires_grad_(False)
    step = build_cm2ray_step(build_stage(build_sensor(kept_patches), 2), batch, precision)

    @torch.inference_mode()
    @use_ieee_float32()
    def run_frozen_pass() -> None:
        with torch.autocast(torch.device(DEVICE).type, torch.bfloat16, precision == "bf16"):
            frozen(batch["input"].to(DEVICE))

    return step, run_frozen_pass


def measure_cm2net(precision: Precision) -> dict[str, float]:
    """Each result is the median over the rounds."""
    steps = [
        build_paper_steps(precision),
        *build_cm2net_steps(None, precision),
        *build_cm2net_steps(49, precision),
    ]
    rounds = []
    for baseline_seconds, *seconds in time_interleaved_steps(steps):
        results = {"paper_clips_per_second": 3 * CLIPS / baseline_seconds}
        variants = {"dense": seconds[:2], "fast": seconds[2:]}
        for name, (step_seconds, frozen_seconds) in variants.items():
            results[f"{name}_clips_per_second"] = CLIPS / step_seconds
            total_seconds = 3 * step_seconds + ONE_OFF_PASSES * frozen_seconds / EPOCHS
            results[f"train_{name}"] = baseline_seconds / total_seconds
        rounds.append(results)
    return {key: statistics.median(results[key] for results in rounds) for key in rounds[0]}


def benchmark_cm2net() -> dict[str, float]:
    return measure_each_precision(measure_cm2net)


def get_peak_bytes() -> int:
    if GPU:
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class StepCost(NamedTuple):
    seconds: float
    peak_bytes: int


def measure_step_cost(step: Callable[[], object], initial_bytes: int) -> StepCost:
    """Peak memory needs a separate process for each step, so these steps are not interleaved."""
    best_seconds = min(seconds for [seconds] in time_interleaved_steps([step], 2))
    return StepCost(best_seconds, get_peak_bytes() - initial_bytes)


def measure_full_swin(precision: Precision) -> StepCost:
    from torchvision.models.video import swin3d_b

    initial_bytes = get_peak_bytes()
    model = swin3d_b(num_classes=CLASSES)
    model.compilable = True
    step = build_baseline_step(
        model, lambda x, y: F.cross_entropy(model(x.movedim(-1, 1) / 255), y), precision
    )
    batch = [generate_frames(SWIN_CLIPS, 32), torch.randint(CLASSES, (SWIN_CLIPS,))]
    if GPU:
        batch = [tensor.pin_memory() for tensor in batch]
    return measure_step_cost(lambda: step(*batch), initial_bytes)


def measure_adapted_swin(variant: str, precision: Precision) -> StepCost:
    initial_bytes = get_peak_bytes()
    spec = AdaptedSpec(SwinArchitecture(), AdapterSettings(), PrefixSettings(), CLASSES)
    if variant == "light":
        spec = replace(spec, adapters=AdapterSettings(0.125, sites="mlp"), prefix=None)
    sides = []
    if variant == "audio":
        sides.append(SideSpec(32, 384, (1, 2, 3, 4), "performer", True))
    network = AdaptedSwin(spec, sides, VideoSwin(spec.architecture).state_dict())
    network.trunk.activation_checkpointing = variant == "checkpointed"
    batch = {
        "input": generate_frames(SWIN_CLIPS, 32),
        "target": torch.randint(CLASSES, (SWIN_CLIPS, 1)),
    }
    if sides:
        batch["side0"] = torch.randn(SWIN_CLIPS, 32, 384)
    step = build_cm2ray_step(AdaptStage(network, "single_label", [CLASSES]), batch, precision)
    return measure_step_cost(step, initial_bytes)


def measure_cm3t(precision: Precision) -> dict[str, float]:
    baseline = run_in_new_process(measure_full_swin, precision)
    results = {
        "swin_clips_per_second": SWIN_CLIPS / baseline.seconds,
        "swin_gigabytes": baseline.peak_bytes / 1e9,
    }
    for variant in ("", "checkpointed", "light", "audio"):
        cost = run_in_new_process(measure_adapted_swin, variant, precision)
        suffix = f"_{variant}" if variant else ""
        results[f"cm3t_step{suffix}"] = baseline.seconds / cost.seconds
        results[f"cm3t_memory{suffix}"] = cost.peak_bytes / baseline.peak_bytes
    return results


def benchmark_cm3t() -> dict[str, float]:
    return measure_each_precision(measure_cm3t)


def run_in_new_process(function: Callable, *arguments: object):
    """Call ``function`` in a new process, so that its peak memory is measured separately."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


BENCHMARKS = {"cm2net": benchmark_cm2net, "cm3t": benchmark_cm3t}

if __name__ == "__main__":
    print(torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads")
    requested_names = [name for name in BENCHMARKS if name in sys.argv]
    for name in requested_names or BENCHMARKS:
        results = BENCHMARKS[name]()
        print(json.dumps({key: round(value, 3) for key, value in results.items()}, indent=1))
