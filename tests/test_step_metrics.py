"""The metrics of each window of steps, against values that the tests compute themselves."""

import time
from dataclasses import replace

import pytest
import torch
import toy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_gpu_path import DEVICES, STAGE_BUILDERS, load_first_groups
from torch.nn import functional as F

from cm2ray import storage
from cm2ray.training.engine import Engine
from cm2ray.training.monitor import WINDOW_STEPS, StepMonitor
from cm2ray.training.step_log import StepLog, read_step_metrics

CPU = torch.device("cpu")


def measure_steps(engine, get_batches, step_count, learning_rate_factor=1.0):
    windows = []
    monitor = StepMonitor(engine, 10, windows.append)
    for step in range(1, step_count + 1):
        is_last = step == step_count
        monitor.run_step(
            get_batches(), learning_rate_factor, epoch=1, step=step, ends_epoch=is_last
        )
    monitor.flush()
    return windows


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.05)])
@pytest.mark.parametrize("build", STAGE_BUILDERS)
def test_gradient_norm_matches_autograd_before_clipping(build, precision, tolerance, device):
    batches = load_first_groups(build, device)
    stage = build().to(device)
    loss = sum(map(stage, batches)) / len(batches)
    gradients = torch.autograd.grad(loss, [p for p in stage.parameters() if p.requires_grad])
    expected_norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
    settings = replace(toy.SETTINGS, max_grad_norm=expected_norm / 2)
    engine = Engine(build(), settings, len(batches), precision, device)
    [metrics] = measure_steps(engine, lambda: batches, 1)
    # The tolerance is for the order of summation, and for rounding in half precision.
    assert metrics["step/gradient_norm"] == pytest.approx(expected_norm, rel=tolerance)
    assert metrics["step/loss"] == pytest.approx(loss.item(), rel=tolerance)


def test_loss_terms_are_unweighted_and_add_up_to_loss():
    [batch, _] = load_first_groups(toy.build_stage, CPU)
    stage = toy.build_stage()
    scores = stage.sensor(batch["input"], batch["input_present"]).embedding @ stage.labels().T
    is_labelled = batch["input_present"] & (batch["target"] >= 0)
    logits = scores[is_labelled] / stage.objective.tau
    expected_class_loss = F.cross_entropy(logits, batch["target"][is_labelled]).item()
    [metrics] = measure_steps(Engine(stage, toy.SETTINGS), lambda: [batch], 1)
    assert metrics["step/class_loss"] == pytest.approx(expected_class_loss, rel=1e-5)
    weights = {"class_loss": 0.5, "text_loss": 0.5, "prompt_loss_1": 0.3, "prompt_loss_2": 0.2}
    weights["transfer_loss"] = 0.7
    total = sum(weight * metrics[f"step/{name}"] for name, weight in weights.items())
    assert metrics["step/loss"] == pytest.approx(total, rel=1e-5)


def test_windows_report_timing_and_leave_weights_unchanged():
    [batch, _] = load_first_groups(toy.build_stage, CPU)
    monitored, plain = (Engine(toy.build_stage(), toy.SETTINGS) for _ in range(2))

    def load_slowly():
        time.sleep(0.02)
        yield batch

    start_seconds = time.perf_counter()
    first, last = measure_steps(monitored, load_slowly, WINDOW_STEPS + 2, 0.5)
    elapsed_seconds = time.perf_counter() - start_seconds
    losses = [plain.step([batch], 0.5).item() for _ in range(WINDOW_STEPS + 2)]
    torch.testing.assert_close(monitored.parameters, plain.parameters, atol=0, rtol=0)
    assert (first["step"], last["step"]) == (WINDOW_STEPS, WINDOW_STEPS + 2)
    assert last["step/loss"] == pytest.approx(sum(losses[-2:]) / 2, rel=1e-6)
    learning_rates = {group["lr"] for group in plain.optimizer.param_groups}
    assert {last["step/learning_rate"], last["step/new_learning_rate"]} == learning_rates
    window_seconds = 100 / first["step/clips_per_second"] + 20 / last["step/clips_per_second"]
    assert window_seconds == pytest.approx(elapsed_seconds, rel=0.1)
    assert 0.02 <= first["step/data_wait_seconds"] < elapsed_seconds / WINDOW_STEPS
    assert 0.1 < last["step/peak_memory_gib"] < 100


@pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU")
def test_monitor_never_synchronizes_with_gpu():
    engine = Engine(toy.build_stage(), toy.SETTINGS, 2, "bf16", DEVICES[-1])
    batches = load_first_groups(toy.build_stage, engine.device)
    engine.step(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(measure_steps(engine, lambda: batches, 2 * WINDOW_STEPS)) == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_step_log_writes_once_per_flush_and_replaces_repeated_steps(directory, tmp_path):
    for steps, loss in (([10, 20, 30], 1.0), ([20, 30, 40], 2.0)):
        step_log = StepLog(directory, f"{directory}/curves")
        for step in steps:
            step_log.add_metrics({"epoch": 1, "step": step, "step/loss": loss})
        step_log.flush()
        step_log.close()
    expected = [(10, 1.0), (20, 2.0), (30, 2.0), (40, 2.0)]
    assert [(row["step"], row["step/loss"]) for row in read_step_metrics(directory)] == expected
    names = [name for name, _ in storage.list_files(f"{directory}/curves")]
    assert len(names) == 2
    for name in names:
        storage.copy(f"{directory}/curves/{name}", str(tmp_path / "copy" / name))
    events = EventAccumulator(str(tmp_path / "copy")).Reload().Scalars("step/loss")
    assert [(event.step, event.value) for event in events] == expected
