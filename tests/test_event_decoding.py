"""The Viterbi search against enumeration, and event figures against a grid of instants."""

from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cm2ray.data.timing import Annotation, WindowLayout
from cm2ray.evaluation.event_decoding import DecoderSettings, EventDecoder, EventModel
from cm2ray.evaluation.event_metrics import compare_events, summarize_classes, summarize_events
from cm2ray.evaluation.segments import Segment
from cm2ray.evaluation.transitions import fit_transition_costs
from cm2ray.evaluation.viterbi import ViterbiSearch
from cm2ray.evaluation.window_suppression import ScoredWindow

SEEDS = st.integers(0, 2**32)


@given(SEEDS, st.booleans(), st.booleans())
def test_search_finds_the_best_of_all_sequences(seed, has_transitions, decides_each_step):
    rng = np.random.default_rng(seed)
    log_likelihoods = rng.normal(size=(6, 3))
    costs = rng.uniform(0, 2, (3, 3)) * has_transitions

    def compute_total(states):
        changes = [0.7 + costs[a, b] for a, b in pairwise(states) if a != b]
        return log_likelihoods[range(6), states].sum() - sum(changes)

    search = ViterbiSearch(0.7, costs if has_transitions else None)
    states = []
    for row in log_likelihoods:
        search.add_step(row)
        if decides_each_step:
            states += search.take_decided_states()
    states += search.take_decided_states(is_final=True)
    assert tuple(states) == max(product(range(3), repeat=6), key=compute_total)


@given(SEEDS)
def test_search_leaves_no_more_steps_open_than_its_lag(seed):
    search = ViterbiSearch(100, None, max_lag=4)
    decided_count = 0
    for count, row in enumerate(np.random.default_rng(seed).normal(size=(30, 3)), start=1):
        search.add_step(row)
        decided_count += len(search.take_decided_states())
        assert decided_count == max(count - 4, 0)


def score_windows(annotations, classes, seconds):
    """Each class's probability is its fraction of a window of 2 s."""
    for start in np.arange(0, seconds - 1.99, 0.4):
        probabilities = np.zeros(len(classes))
        for first, last, label in annotations:
            probabilities[classes.index(label)] += max(min(last, start + 2) - max(first, start), 0)
        probabilities[classes.index("background")] = 2 - probabilities.sum()
        yield ScoredWindow(start, start + 2, probabilities / 2)


def test_decoder_places_boundaries_between_windows_and_omits_background():
    classes = ["a", "background", "b"]
    annotations = [(3.13, 7.5, "a"), (7.5, 11.05, "b"), (15.3, 19.9, "a")]
    model = EventModel(classes, 2, 0.4, 1, DecoderSettings())
    windows = list(score_windows(annotations, classes, 24))
    # One wrong window in an event, and one in the background, change nothing.
    for index in (10, 30):
        windows[index] = windows[index]._replace(probabilities_K=np.array([0.05, 0.05, 0.9]))
    events = model.decode_events(windows)
    assert [event.label for event in events] == ["a", "b", "a"]
    expected = [annotation[:2] for annotation in annotations]
    np.testing.assert_allclose([event[:2] for event in events], expected, atol=0.01)

    decoder = EventDecoder(model, max_delay=8)
    streamed = []
    for window in windows:
        decoder.add_window(window)
        decoder.decide_windows()
        streamed += decoder.take_events()
    assert streamed == events


def test_transitions_decide_between_classes_that_look_alike():
    classes = ["lie_down", "lying", "sit_down", "sitting"]
    recording = [Annotation(0, 2, "sit_down"), Annotation(2, 9, "sitting")]
    other = [Annotation(0, 2, "lie_down"), Annotation(2, 9, "lying")]
    costs = fit_transition_costs([recording, other] * 5, classes, WindowLayout(1, 1, "ignore"))
    assert costs[2][1] == pytest.approx(np.log(5.2 / 0.2), abs=0.01)
    rows = [[0, 0, 1, 0]] * 2 + [[0, 0.52, 0, 0.48]] * 7
    windows = [ScoredWindow(index, index + 1, np.array(row)) for index, row in enumerate(rows)]
    labels = [
        EventModel(classes, 1, 1, 1, DecoderSettings(), table).decode_events(windows)[-1].label
        for table in (None, np.array(costs))
    ]
    assert labels == ["lying", "sitting"]


def draw_instants(rng):
    """A label, or none, for each of 60 seconds."""
    return np.repeat(rng.choice(["a", "b", ""], 60), rng.integers(1, 9, 60))[:60]


def list_runs(labels):
    edges = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1), len(labels)]
    return [(start, end, str(labels[start])) for start, end in pairwise(edges) if labels[start]]


@given(SEEDS, st.sampled_from(["background", "ignore"]))
def test_figures_equal_those_counted_on_a_grid(seed, gaps):
    rng = np.random.default_rng(seed)
    expected = draw_instants(rng)
    predicted = np.where(draw_instants(rng) == "a", draw_instants(rng), expected)
    annotations = [Annotation(*run) for run in list_runs(expected)]
    events = [Segment(*run, 1) for run in list_runs(predicted)]
    comparison = compare_events(annotations, events, 60, gaps)

    counts = expected != "" if gaps == "ignore" else np.ones(60, bool)
    pieces = list_runs(np.where(counts, predicted, ""))

    def is_match(first, second):
        a, b = set(range(*first[:2])), set(range(*second[:2]))
        return first[2] == second[2] and 2 * len(a & b) >= len(a | b)

    hit_count = sum(any(is_match(true, piece) for piece in pieces) for true in annotations)
    figures = summarize_events([comparison])
    assert figures == pytest.approx(
        {
            "f1": 200 * hit_count / (len(pieces) + len(annotations)),
            "precision": 100 * hit_count / len(pieces),
            "recall": 100 * hit_count / len(annotations),
            "false_positives_per_hour": 3600 * (len(pieces) - hit_count) / counts.sum(),
            "time_accuracy": 100 * (predicted == expected)[counts].mean(),
        },
        abs=0.006,
    )
    for label in set(expected) - {""}:
        accuracy = 100 * (predicted[expected == label] == label).mean()
        actual = summarize_classes([comparison])[label]["time_accuracy"]
        assert actual == pytest.approx(accuracy, abs=0.006)


def test_window_beside_a_more_confident_one_of_another_class_gives_no_event():
    rows = [[0.5, 0.5], [0.99, 0.01], [0.1, 0.9], [0.5, 0.5], [0.5, 0.5], [0.1, 0.9], [0.5, 0.5]]
    windows = [ScoredWindow(index, index + 3, np.array(row)) for index, row in enumerate(rows)]

    def decode_labels(exclusion):
        settings = DecoderSettings(switch_cost=0, threshold=0.7, exclusion=exclusion)
        events = EventModel(["a", "b"], 3, 1, 1, settings).decode_events(windows)
        return [event.label for event in events]

    assert decode_labels(0) == ["a", "b", "b"]
    assert decode_labels(0.67) == ["a", "b"]


@pytest.mark.parametrize(("next_start", "expected_start"), [(10.5, 12), (0, 0)])
def test_event_after_finish_does_not_overlap_the_last_one(next_start, expected_start):
    decoder = EventDecoder(EventModel(["walk"], 2, 0.5, 1, DecoderSettings()))
    for start in (10, next_start):
        decoder.add_window(ScoredWindow(start, start + 2, np.ones(1)))
        decoder.finish()
    assert [event.start for event in decoder.take_events()] == [10, expected_start]
