"""Refining a teacher's scores, on clusters whose true classes are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cm2ray.training.pseudo_labels import refine_teacher_scores

CLASS_COUNT = 6


def draw_clips(class_sizes, teacher_noise, seed=0):
    rng = np.random.default_rng(seed)
    classes = rng.permutation(np.repeat(np.arange(CLASS_COUNT), class_sizes))
    scores = 0.4 * np.eye(CLASS_COUNT)[classes] + rng.normal(
        0, teacher_noise, (len(classes), CLASS_COUNT)
    )
    descriptors = rng.normal(size=(CLASS_COUNT, 20))[classes]
    descriptors += rng.normal(0, 0.5, descriptors.shape)
    return classes, np.float32(scores), np.float32(descriptors)


@pytest.mark.parametrize("class_sizes", [[8] * 6, [200, 40, 8, 8, 4, 0], [800] * 6])
def test_refinement_corrects_a_noisy_teacher_at_any_class_balance(class_sizes):
    errors_before = errors_after = 0
    for seed in range(1 if sum(class_sizes) > 1000 else 10):
        classes, scores, descriptors = draw_clips(class_sizes, 0.14, seed)
        errors_before += (scores.argmax(1) != classes).sum()
        errors_after += (refine_teacher_scores(scores, descriptors).argmax(1) != classes).sum()
    assert errors_after < errors_before


@given(st.lists(st.integers(0, 60), min_size=6, max_size=6).filter(any), st.integers(0, 99))
def test_confident_teacher_is_kept_at_any_class_balance(class_sizes, seed):
    classes, scores, descriptors = draw_clips(class_sizes, 0.01, seed)
    refined = refine_teacher_scores(2 * scores, descriptors)
    np.testing.assert_array_equal(refined.argmax(1), classes)
