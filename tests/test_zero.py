"""Two DeepSpeed workers against one plain process. All cases share one pair of processes."""

import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import toy
from torch import distributed as dist

from cm2ray.training.engine import Engine
from cm2ray.training.zero import ZeroEngine

pytestmark = pytest.mark.cluster
ZERO_STAGES = range(4)


def build_plain_engine(build=toy.build_stage):
    return Engine(build(), toy.SETTINGS, toy.PLAN.groups_per_step)


def run_worker(rank, directory):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    dist.init_process_group("gloo", f"file://{directory}/group", rank=rank, world_size=2)
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero import GatheredParameters

    results = {}

    def run_case(
        name, zero, precision="fp32", stop_after_step=None, build=toy.build_stage, **options
    ):
        engine = ZeroEngine(
            build(**options), toy.SETTINGS, toy.PLAN.groups_per_step, precision, zero=zero
        )
        windows = results[f"{name}-windows", zero] = []
        results[name, zero] = toy.train_stage(
            engine, directory / f"{name}{zero}", rank, 2, None, stop_after_step, windows.append
        )
        if name == "adapted":
            backbone = engine.module.network.trunk
            with GatheredParameters(list(backbone.parameters())):
                results["backbone", zero] = {k: v.clone() for k, v in backbone.state_dict().items()}
        engine.close()
        dist.barrier()

    for zero in ZERO_STAGES:
        run_case("uninterrupted", zero)
        run_case("checkpointed", zero, activation_checkpointing=True)
        run_case("resumed-from-one-process", zero)
        run_case("resumed-in-one-process", zero, stop_after_step=3)
        run_case("convolutional", zero, stop_after_step=2, build=toy.build_convolutional_stage)
        run_case(
            "convolutional",
            zero,
            build=toy.build_convolutional_stage,
            activation_checkpointing=True,
        )
        run_case("convolutional-bf16", zero, "bf16", build=toy.build_convolutional_stage)
        run_case("bf16", zero, "bf16")
        if zero in (0, 3):
            run_case("compact", zero, "bf16" if zero else "fp32", build=toy.build_compact_stage)
        if zero >= 2:
            run_case(
                "adapted", zero, build=toy.build_adapt_stage, activation_checkpointing=zero == 3
            )
            run_case("adapted-bf16", zero, "bf16", build=toy.build_adapt_stage)
        # DeepSpeed rejects fp16 on processors where it is slow. Speed does not matter here.
        with mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True):
            run_case("fp16", zero, "fp16")
            run_case("convolutional-fp16", zero, "fp16", build=toy.build_convolutional_stage)
            if zero == 2:
                run_case("compact", zero, "fp16", build=toy.build_compact_stage)
                run_case("adapted-fp16", zero, "fp16", build=toy.build_adapt_stage)
    if rank == 0:
        torch.save(results, directory / "results.pt")
    dist.destroy_process_group()


class Runs(NamedTuple):
    single_process: toy.TrainResult
    # Keyed by the case's name and the ZeRO stage.
    by_case: dict


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("zero")
    for zero in ZERO_STAGES:
        toy.train_stage(
            build_plain_engine(), directory / f"resumed-from-one-process{zero}", stop_after_step=3
        )
    torch.multiprocessing.spawn(run_worker, (directory,), nprocs=2)
    with torch.serialization.safe_globals([toy.TrainResult]):
        results = torch.load(directory / "results.pt")
    for zero in ZERO_STAGES:
        results["resumed-in-one-process", zero] = toy.train_stage(
            build_plain_engine(), directory / f"resumed-in-one-process{zero}"
        )
    return Runs(toy.train_stage(build_plain_engine(), directory / "single-process"), results)


@pytest.mark.parametrize("zero", ZERO_STAGES)
@pytest.mark.parametrize(
    "case", ["uninterrupted", "checkpointed", "resumed-from-one-process", "resumed-in-one-process"]
)
def test_two_workers_match_weights_of_one_process(runs, case, zero):
    expected_history, expected = runs.single_process
    history, weights = runs.by_case[case, zero]
    # Six steps move each weight by up to 1e-2, so 1e-5 leaves room for rounding alone.
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)
    for epoch, expected_epoch in zip(history, expected_history, strict=True):
        assert epoch == pytest.approx(expected_epoch, abs=1e-4)


@pytest.mark.parametrize("zero", ZERO_STAGES)
# Half precision rounds the activations, and so changes the weights of later steps.
@pytest.mark.parametrize(
    ("case", "tolerance"), [("uninterrupted", 1e-3), ("bf16", 0.1), ("fp16", 0.1)]
)
def test_two_workers_report_step_metrics_of_one_process(runs, case, tolerance, zero, tmp_path):
    expected_windows = []
    toy.train_stage(build_plain_engine(), tmp_path, on_metrics=expected_windows.append)
    windows = runs.by_case[f"{case}-windows", zero]
    for metrics, expected in zip(windows, expected_windows, strict=True):
        for key in ("step/gradient_norm", "step/class_loss", "step/prompt_loss_2"):
            assert metrics[key] == pytest.approx(expected[key], rel=tolerance)


@pytest.mark.parametrize("zero", ZERO_STAGES)
def test_batchnorm_is_independent_of_workers_padding_and_restart(runs, zero, tmp_path):
    expected_history, expected = toy.train_stage(
        build_plain_engine(toy.build_convolutional_stage), tmp_path
    )
    history, state = runs.by_case["convolutional", zero]
    assert sum(name.endswith("running_var") for name in state) == 2
    # Adam magnifies rounding where BatchNorm leaves a weight almost no gradient.
    torch.testing.assert_close(state, expected, atol=2e-4, rtol=0)
    assert history[-1] == pytest.approx(expected_history[-1], abs=1e-4)
    # Under ZeRO 0, fp16 spends these few steps on finding its loss scale.
    precisions = ["bf16", "fp16"] if zero else ["bf16"]
    for precision in precisions:
        loss = runs.by_case[f"convolutional-{precision}", zero].history[-1]["loss"]
        assert loss == pytest.approx(expected_history[-1]["loss"], rel=0.02)


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_compact_encoder_trains_on_two_workers(runs, zero, tmp_path):
    expected = toy.train_stage(build_plain_engine(toy.build_compact_stage), tmp_path)
    history, state = runs.by_case["compact", zero]
    assert all(tensor.isfinite().all() for tensor in state.values())
    # Each worker draws its own augmentation, so the losses agree only roughly.
    assert history[0]["loss"] == pytest.approx(expected.history[0]["loss"], rel=0.15)


@pytest.mark.parametrize("zero", ZERO_STAGES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_weight_change_approximates_float32(runs, precision, zero):
    start = dict(build_plain_engine().gather_weights())

    def compute_weight_change(weights):
        return torch.cat([(weights[name] - start[name]).flatten() for name in start])

    exact = compute_weight_change(runs.single_process.weights)
    rounded = compute_weight_change(runs.by_case[precision, zero].weights)
    assert 0 < (rounded - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("zero", [2, 3])
def test_plugins_match_one_process_and_backbone_stays_frozen(runs, zero, tmp_path):
    start = toy.build_adapt_stage()
    expected_history, expected = toy.train_stage(
        build_plain_engine(toy.build_adapt_stage), tmp_path
    )
    history, weights = runs.by_case["adapted", zero]
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)
    assert history[-1] == pytest.approx(expected_history[-1], abs=1e-4)
    assert not any(torch.equal(start.get_parameter(name), w) for name, w in weights.items())
    # These are what a checkpoint holds.
    assert not any("trunk" in name for name in weights)
    frozen = start.network.trunk.state_dict()
    torch.testing.assert_close(runs.by_case["backbone", zero], dict(frozen), atol=0, rtol=0)
    for case in (("adapted-bf16", zero), ("adapted-fp16", 2)):
        assert runs.by_case[case].history[-1]["loss"] == pytest.approx(
            history[-1]["loss"], rel=0.05
        )
