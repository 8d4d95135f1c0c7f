import math

import pytest
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st
from support import randomize
from torch.nn import functional as F

from cm2ray.networks.sensor import Sensor
from cm2ray.networks.settings import Architecture, EncoderSpec
from cm2ray.training.cm2net import FixedLabels, LearnedLabels, Prompt, Stage
from cm2ray.training.loss_settings import LossSettings, Objective

SPEC = EncoderSpec(Architecture(width=8), 2, None, motion_readout=True, embedding_width=6)


def compute_cosine(a, b):
    a, b = a.tolist(), b.tolist()
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def compute_cross_entropy(anchor, candidates, target_index, tau):
    terms = [math.exp(compute_cosine(anchor, candidate) / tau) for candidate in candidates]
    return -math.log(terms[target_index] / sum(terms))


def compute_equation_13(w, v, tau):
    v2t = sum(compute_cross_entropy(v[i], w, i, tau) for i in range(len(v)))
    t2v = sum(compute_cross_entropy(w[j], v, j, tau) for j in range(len(w)))
    return (v2t + t2v) / max(len(v), 1)


@given(
    seed=st.integers(0, 1000),
    num_rows=st.integers(1, 7),
    omega=st.lists(st.floats(0.1, 2), max_size=3),
    lambda_=st.floats(0, 1),
    tau=st.sampled_from([1.0, 0.07]),
    missing_fraction=st.sampled_from([0, 0.4]),
)
def test_stage_loss_matches_equation_10(seed, num_rows, omega, lambda_, tau, missing_fraction):
    torch.manual_seed(seed)
    epsilon = 0.3
    earlier = [f"sensor{index}" for index in range(len(omega))]
    settings = LossSettings(lambda_, epsilon, dict(zip(earlier, omega, strict=True)), tau)
    objective = Objective(
        lambda_, tau, tuple(settings.get_prompt_weights(earlier).values()), 0.8, 0.25
    )
    if omega:
        labels = FixedLabels(F.normalize(torch.randn(4, 6)))
    else:
        labels = LearnedLabels(torch.randn(4, 5), 6, True)
    stage = Stage(Sensor(SPEC), labels, [Prompt(5, 8) for _ in omega], objective)
    batch = {
        "input": torch.randn(num_rows, SPEC.backbone_width),
        "target": torch.randint(4, (num_rows,)),
    }
    batch |= {f"prompt{index}": torch.randn(num_rows, 5) for index in range(len(omega))}
    batch |= {
        f"{k}_present": torch.rand(num_rows) >= missing_fraction for k in batch if k != "target"
    }
    batch["target"][torch.rand(num_rows) < missing_fraction] = -1
    batch["teacher"] = torch.rand(num_rows, 4)

    f = stage.sensor(batch["input"]).feature
    v = stage.sensor.head(f)
    w = labels()
    rows = [i for i in range(num_rows) if batch["input_present"][i]]
    labelled_rows = [i for i in rows if batch["target"][i] >= 0]
    classes = sum(
        compute_cross_entropy(v[i], w, batch["target"][i], tau) for i in labelled_rows
    ) / max(len(labelled_rows), 1)
    text = compute_equation_13(
        [w[batch["target"][i]] for i in labelled_rows], [v[i] for i in labelled_rows], tau
    )
    prompts = 0
    for index, weight in enumerate(omega):
        mapped = stage.prompts[index].mapping(batch[f"prompt{index}"])
        paired = [i for i in rows if batch[f"prompt{index}_present"][i]]
        prompts += weight * compute_equation_13(
            [mapped[i] for i in paired], [f[i] for i in paired], tau
        )

    transfer = 0
    for i in set(rows) - set(labelled_rows):
        mixed = [
            0.75 * batch["teacher"][i, c] + 0.25 * compute_cosine(v[i], w[c]) for c in range(4)
        ]
        sharpened = [math.exp(score / 0.1) for score in mixed]
        for c, weight in enumerate(sharpened):
            probability = weight / sum(sharpened) / (len(rows) - len(labelled_rows))
            transfer += probability * compute_cross_entropy(v[i], w, c, 0.1)

    loss = stage(batch)
    expected = (1 - lambda_) * classes + lambda_ * text + epsilon * prompts + 0.8 * transfer
    assert loss.item() == pytest.approx(expected, rel=1e-4, abs=1e-5)
    # ZeRO needs a gradient for every parameter on every worker, whatever the masks.
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, list(stage.parameters())))


def test_prompt_weights_are_equal_when_omega_is_unset():
    assert LossSettings(epsilon=0.5).get_prompt_weights(["a", "b"]) == {"a": 0.25, "b": 0.25}
    assert LossSettings(epsilon=1, omega={"a": 0}).get_prompt_weights(["a", "b"]) == {"b": 0.5}
    assert LossSettings(epsilon=0).get_prompt_weights(["a"]) == {}


def test_window_readout_gets_gradients_and_changes_no_other_gradient():
    stage = toy.build_stage()
    batch = toy.build_source().load_batch([0], 0, 1)
    batch = {name: torch.from_numpy(values) for name, values in batch.items()}

    def compute_gradients():
        stage.zero_grad()
        stage(batch).backward()
        return {name: p.grad for name, p in stage.named_parameters() if p.grad is not None}

    before = compute_gradients()
    randomize(stage.sensor.window, seed=1)
    after = compute_gradients()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if ".window." in name} != set()
