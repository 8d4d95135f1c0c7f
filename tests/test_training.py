import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st

from cm2ray import storage
from cm2ray.data.batches import PADDING, BatchPlan
from cm2ray.errors import UserError
from cm2ray.training.checkpoints import Checkpoints, TrainState
from cm2ray.training.engine import Engine


def build_engine(settings=toy.SETTINGS, **options):
    return Engine(toy.build_stage(**options), settings, toy.PLAN.groups_per_step)


@given(
    num_train=st.integers(2, 70),
    num_val=st.integers(0, 30),
    group_size=st.integers(2, 8),
    groups=st.integers(1, 4),
    workers=st.integers(1, 5),
)
def test_batch_plan_has_each_clip_once_per_epoch_on_any_number_of_workers(
    num_train, num_val, group_size, groups, workers
):
    plan = BatchPlan(num_train, num_val, groups * group_size, group_size, epochs=2, seed=1)
    for epoch in range(2):
        seen_indices = []
        start = plan.get_position(epoch * plan.steps_per_epoch)
        for position in range(start, start + plan.groups_per_epoch):
            shards = np.stack([plan.get_shard(position, rank, workers) for rank in range(workers)])
            group = shards[shards != PADDING]
            assert sorted(group) == sorted(plan.get_group(position))
            assert 0 < len(group) <= group_size
            seen_indices += group.tolist()
        assert sorted(seen_indices[:num_train]) == list(range(num_train))
        assert sorted(seen_indices[num_train:]) == list(range(num_train, num_train + num_val))


@given(counts=st.lists(st.integers(1, 130), min_size=2, max_size=6), unlabelled=st.integers(0, 9))
def test_balanced_epochs_draw_each_class_equally_often(counts, unlabelled):
    classes = np.repeat(np.arange(-1, len(counts)), [unlabelled, *counts])
    plan = BatchPlan(len(classes), 0, 8, 8, epochs=1, seed=0, balance=classes)
    drawn = np.bincount(
        np.concatenate([plan.get_group(p) for p in range(plan.num_groups)]), minlength=len(classes)
    )
    assert drawn[classes < 0].tolist() == [1] * unlabelled
    for target in range(len(counts)):
        draw_counts = drawn[classes == target]
        assert abs(draw_counts.sum() - sum(counts) / len(counts)) < 1
        assert draw_counts.max() - draw_counts.min() <= 1


def test_repeated_clip_gets_new_augmentation_on_any_number_of_workers():
    plan = replace(toy.PLAN, balance=np.array([0] + [1] * 18))
    source = replace(toy.build_source(), plan=plan)
    positions = range(plan.num_train_groups)
    rows = [
        source.load_batch([p], 0, 1)["input"][: len(plan.get_group(p))][plan.get_group(p) == 0]
        for p in positions
    ]
    assert len(np.unique(np.concatenate(rows), axis=0)) >= 9
    single_worker = source.load_batch([1], 0, 1)
    second_of_two = source.load_batch([0, 1], 1, 2)
    np.testing.assert_array_equal(second_of_two["input"][3:5], single_worker["input"][1::2])


def test_order_and_augmentation_depend_only_on_seed_and_epoch():
    plan = toy.PLAN
    assert plan.get_group(0).tolist() != plan.get_group(plan.groups_per_epoch).tolist()
    assert plan.get_group(0).tolist() != replace(plan, seed=1).get_group(0).tolist()
    single_worker = toy.build_source().load_batch([1], 0, 1)
    second_of_two = toy.build_source().load_batch([0, 1], 1, 2)
    np.testing.assert_array_equal(second_of_two["input"][3:5], single_worker["input"][1::2])
    assert second_of_two["input_present"][3:].tolist() == [True, True, False]


def test_training_loop_matches_adamw_with_cosine_decay(tmp_path):
    history, weights = toy.train_stage(build_engine(), tmp_path)

    stage = toy.build_stage()
    batches = toy.build_source()
    named = {name: p for name, p in stage.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(
        {
            "params": [p],
            "lr": 1e-3 if ".trunk." in name else 2e-3,
            "weight_decay": 0.05 if p.ndim > 1 else 0.0,
        }
        for name, p in named.items()
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for first in (0, 2, 6, 8, 12, 14):
        for position in (first, first + 1):
            batch = {k: torch.tensor(v) for k, v in batches.load_batch([position], 0, 1).items()}
            (stage(batch) / 2).backward()
        torch.nn.utils.clip_grad_norm_(named.values(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.testing.assert_close(weights, named, atol=1e-5, rtol=0)

    reader, refs = batches.columns["input"]
    inputs = torch.tensor(np.stack([reader.read_view(ref) for ref in refs[19:]]))
    predictions = (stage.eval().sensor(inputs)[1] @ stage.labels().T).argmax(1).numpy()
    assert history[-1]["val_score"] == pytest.approx(
        100 * (predictions == batches.values["target"][19:]).mean()
    )


def test_resumed_run_matches_uninterrupted_run_when_newest_checkpoint_is_truncated(
    tmp_path, directory
):
    expected = toy.train_stage(build_engine(dropout=0.2), tmp_path / "uninterrupted")
    assert (
        toy.train_stage(build_engine(dropout=0.2), f"{directory}/resumed", stop_after_epoch=2)
        is None
    )
    # The newest checkpoint is also truncated, so the run must resume from the previous one.
    newest_name = max(name for name, _ in storage.list_files(f"{directory}/resumed"))
    newest = f"{directory}/resumed/{newest_name}"
    storage.write_bytes(newest, storage.read_bytes(newest)[:5000])
    history, weights = toy.train_stage(build_engine(dropout=0.2), f"{directory}/resumed")
    assert history == expected.history
    torch.testing.assert_close(weights, expected.weights, atol=0, rtol=0)


def test_resumed_run_matches_uninterrupted_run_when_stopped_within_epoch(tmp_path):
    expected = toy.train_stage(build_engine(dropout=0.2), tmp_path / "uninterrupted")
    for step in (1, 3):
        assert (
            toy.train_stage(build_engine(dropout=0.2), tmp_path / "resumed", stop_after_step=step)
            is None
        )
        assert Checkpoints(str(tmp_path / "resumed")).load_latest().train_state.step == step
    history, weights = toy.train_stage(build_engine(dropout=0.2), tmp_path / "resumed")
    assert history == expected.history
    torch.testing.assert_close(weights, expected.weights, atol=0, rtol=0)


def test_checkpoint_pruning_keeps_best_epoch(tmp_path):
    engine = build_engine()
    checkpoints = Checkpoints(str(tmp_path))
    train_state = TrainState()
    batch = {k: torch.tensor(v) for k, v in toy.build_source().load_batch([0], 0, 1).items()}
    by_epoch = []
    for score, loss in [
        (50, 1.0),
        (80, 0.9),
        (80, 0.7),
        (80, 0.8),
        (70, 0.1),
        (60, 0.1),
        (60, 0.1),
    ]:
        engine.step([batch, batch])
        train_state.step += 1
        train_state.history.append({"step": train_state.step, "val_score": score, "val_loss": loss})
        checkpoints.save(engine, train_state)
        by_epoch.append({name: value.clone() for name, value in engine.gather_weights()})
    torch.testing.assert_close(
        checkpoints.load_best_weights(train_state), by_epoch[2], atol=0, rtol=0
    )
    assert len(list(tmp_path.iterdir())) == 3
    assert TrainState(2, [{"step": 1}, {"step": 2}]).best_epoch == 1


def test_training_raises_when_loss_is_not_finite(tmp_path):
    engine = build_engine()
    engine.module.labels.text_features.fill_(math.nan)
    with pytest.raises(UserError, match="loss became nan in epoch 1"):
        toy.train_stage(engine, tmp_path)
    assert not list(tmp_path.iterdir())


def test_checkpoint_with_flipped_bit_is_neither_resumed_nor_exported(tmp_path):
    toy.train_stage(build_engine(), tmp_path)
    checkpoints = Checkpoints(str(tmp_path))
    train_state = checkpoints.load_latest().train_state
    for path in tmp_path.glob("*.safetensors"):
        content = bytearray(path.read_bytes())
        content[-100] ^= 1
        path.write_bytes(content)
    assert checkpoints.load_latest() is None
    with pytest.raises(UserError, match=str(tmp_path)):
        checkpoints.load_best_weights(train_state)
