"""The one training loop. It depends on neither the method nor Ray.

The engine's module returns a loss in training mode. In evaluation mode it returns, for each row,
whether it is ``counted``, a ``score`` (higher is better), a ``loss`` and its raw ``outputs``.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from cm2ray.data.batches import BatchPlan
from cm2ray.errors import UserError
from cm2ray.training.checkpoint_timer import CheckpointTimer
from cm2ray.training.checkpoints import Checkpoints, TrainState
from cm2ray.training.engine import Batch, Engine
from cm2ray.training.monitor import StepMetrics, StepMonitor

# Yields this worker's shard of each group of the plan, on its device, from a position to the end.
BatchStream = Callable[[int], Iterator[Batch]]
# A score for the outputs of all val clips together, in the plan's order.
Validator = Callable[[np.ndarray], float]


def run_training_loop(
    engine: Engine,
    plan: BatchPlan,
    stream_batches: BatchStream,
    checkpoints: Checkpoints,
    on_step: Callable[[TrainState], None] = lambda train_state: None,
    on_epoch: Callable[[TrainState], None] = lambda train_state: None,
    on_metrics: Callable[[StepMetrics], None] = lambda metrics: None,
    validator: Validator | None = None,
) -> TrainState:
    """Train to the end of ``plan``, from the newest checkpoint if one exists.

    A ``validator`` replaces the mean of the rows' scores. It needs each row's ``index``.
    """
    checkpoint = checkpoints.load_latest()
    train_state = checkpoint.train_state if checkpoint else TrainState()
    num_steps = plan.epochs * plan.steps_per_epoch
    patience = engine.settings.patience
    if train_state.step == num_steps or train_state.should_stop_early(patience):
        return train_state
    batches = stream_batches(plan.get_position(train_state.step))
    if checkpoint:
        first_batch = next(batches)
        engine.module.train()
        engine.restore_state(checkpoint.weights, checkpoint.optimizer_state, first_batch)
        batches = chain([first_batch], batches)
    del checkpoint

    timer = CheckpointTimer(checkpoints.interval_seconds, train_state.step, engine.device)
    monitor = StepMonitor(engine, plan.num_train / plan.steps_per_epoch, on_metrics)
    for epoch in range(len(train_state.history), plan.epochs):
        engine.module.train()
        loss_sum = torch.tensor(train_state.loss_sum, device=engine.device)
        last_step = (epoch + 1) * plan.steps_per_epoch
        while train_state.step < last_step:
            _seed_dropout(plan.seed, train_state.step, engine)
            factor = engine.settings.compute_learning_rate_factor(train_state.step, num_steps)
            train_state.step += 1
            loss_sum += monitor.run_step(
                islice(batches, plan.groups_per_step),
                factor,
                epoch=epoch + 1,
                step=train_state.step,
                ends_epoch=train_state.step == last_step,
            )
            if timer.next_poll_step <= train_state.step < last_step:
                train_state.loss_sum = loss_sum.item()
                _require_finite_loss(train_state.loss_sum, epoch)
                if timer.poll_checkpoint_due(train_state.step):
                    checkpoints.save(engine, train_state)
                    timer.record_save()
            on_step(train_state)
        loss = loss_sum.item() / plan.steps_per_epoch
        monitor.flush()
        _require_finite_loss(loss, epoch)
        train_state.loss_sum = 0.0
        metrics = {"epoch": epoch + 1, "step": train_state.step, "loss": loss}
        metrics |= _run_validation(engine, plan, batches, validator)
        _require_finite_loss(metrics.get("val_loss", 0), epoch)
        train_state.history.append(metrics)
        checkpoints.save(engine, train_state)
        timer.record_save()
        on_epoch(train_state)
        if train_state.should_stop_early(patience):
            break
    return train_state


def _require_finite_loss(loss: float, epoch: int) -> None:
    if not math.isfinite(loss):
        raise UserError(
            f"The loss became {loss} in epoch {epoch + 1}. Lower train.lr or train.new_lr, "
            "or set train.max_grad_norm"
        )


def _seed_dropout(seed: int, step: int, engine: Engine) -> None:
    """Dropout depends only on these arguments, so a resumed run matches an uninterrupted one."""
    step_seed = int(np.random.SeedSequence([seed, step, engine.rank]).generate_state(1)[0])
    # torch.manual_seed records a stack trace for each type of accelerator that is not in use.
    torch.default_generator.manual_seed(step_seed)
    if engine.device.type == "cuda":
        torch.cuda.manual_seed(step_seed)


@torch.no_grad()
def _run_validation(
    engine: Engine, plan: BatchPlan, batches: Iterator[Batch], validator: Validator | None
) -> dict[str, float]:
    if not plan.num_val:
        return {}
    engine.module.eval()
    sums = torch.zeros(3, dtype=torch.float64, device=engine.device)
    outputs = []
    for batch in islice(batches, plan.num_val_groups):
        rows = engine.forward(batch)
        if validator:
            is_counted = rows["counted"]
            outputs.append((batch["index"][is_counted].cpu(), rows["outputs"][is_counted].cpu()))
        values = torch.stack([torch.ones_like(rows["score"]), rows["score"], rows["loss"]])
        sums += torch.where(rows["counted"], values, 0).sum(1, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(sums)
    count, score, loss = sums.tolist()
    assert count == plan.num_val, f"validation saw {count} of {plan.num_val} clips"
    val_score = validator(_gather_outputs(outputs)) if validator else score / count
    return {"val_score": val_score, "val_loss": loss / count}


def _gather_outputs(parts: list[tuple[Tensor, Tensor]]) -> np.ndarray:
    """All workers' outputs in order. Each of ``parts`` has some rows' indices and outputs."""
    if dist.is_initialized():
        parts_by_worker: list = [None] * dist.get_world_size()
        dist.all_gather_object(parts_by_worker, parts)
        parts = list(chain.from_iterable(parts_by_worker))
    indices, outputs = map(torch.cat, zip(*parts, strict=True))
    return outputs[indices.argsort()].float().numpy()
