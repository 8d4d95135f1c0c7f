"""Which training clips calibrate a model that has no val."""

from hypothesis import given
from hypothesis import strategies as st

from cm2ray.data.holdout import choose_held_out_rows
from cm2ray.data.rows import Clip
from cm2ray.signals.recordings import Recording, Source


def create_clips(entries):
    return [
        Clip(row, f"clip-{row}", label, "train", subject, {"imu": Source(Recording(uri))}, {})
        for row, (label, subject, uri) in enumerate(entries)
    ]


def choose_rows(clips):
    return choose_held_out_rows(clips, {clip.row: clip.label for clip in clips})


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.sampled_from("123456")), min_size=60))
def test_held_out_subjects_are_complete_and_every_class_stays(entries):
    clips = create_clips([(label, subject, str(n)) for n, (label, subject) in enumerate(entries)])
    rows = choose_rows(clips)
    kept = [clip for clip in clips if clip.row not in rows]
    assert {clip.label for clip in kept} == {clip.label for clip in clips}
    if len({clip.subject for clip in clips}) > 1:
        assert {clip.subject for clip in kept}.isdisjoint(clips[row].subject for row in rows)
    assert choose_rows(clips[::-1]) == rows


def test_without_subjects_a_quarter_of_the_recordings_is_held_out():
    clips = create_clips([("ab"[number % 2], "", str(number // 10)) for number in range(80)])
    rows = choose_rows(clips)
    assert (len(rows), len({row // 10 for row in rows})) == (20, 2)


def test_few_clips_are_all_kept():
    assert not choose_rows(create_clips([("a", str(n % 4), str(n)) for n in range(20)]))
