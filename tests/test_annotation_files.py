import json
import random
from datetime import timedelta
from itertools import pairwise
from xml.dom import minidom

import pytest
from workbooks import write_workbook

from cm2ray import storage
from cm2ray.data.annotations.reading import read_annotations
from cm2ray.data.annotations.stated import read_stated_annotations
from cm2ray.errors import UserError
from cm2ray.evaluation.segments import Segment, Segments
from cm2ray.report.segment_writers import create_segment_writer

EXPECTED = [(1.5, 3, "walk"), (62.5, 70, "sit down")]
ELAN = """<?xml version="1.0" encoding="UTF-8"?>
<ANNOTATION_DOCUMENT><HEADER><MEDIA_DESCRIPTOR TIME_ORIGIN="{origin}"/></HEADER>
<TIME_ORDER><TIME_SLOT TIME_SLOT_ID="a" TIME_VALUE="1000"/><TIME_SLOT TIME_SLOT_ID="b"/>
<TIME_SLOT TIME_SLOT_ID="c" TIME_VALUE="5000"/></TIME_ORDER>
<TIER TIER_ID="default"/>
<TIER TIER_ID="phases">
<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="1" TIME_SLOT_REF1="a" TIME_SLOT_REF2="b">
<ANNOTATION_VALUE>up</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION>
<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="2" TIME_SLOT_REF1="b" TIME_SLOT_REF2="c">
<ANNOTATION_VALUE>down</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION></TIER>
<TIER TIER_ID="parts" PARENT_REF="phases">
<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="4" ANNOTATION_REF="2" PREVIOUS_ANNOTATION="3">
<ANNOTATION_VALUE>second</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION>
<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="3" ANNOTATION_REF="2">
<ANNOTATION_VALUE>first</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION></TIER>
</ANNOTATION_DOCUMENT>"""


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, tier="", seconds=100, names=(), frame_rate=None):
        (tmp_path / "a.csv").write_text(text)
        return read_annotations(str(tmp_path / "a.csv"), tier, seconds, names, frame_rate)

    return write_and_read


def build_task(path, result_type, values, **data):
    results = [{"type": result_type, "from_name": "label", "value": value} for value in values]
    submissions = [{"was_cancelled": True, "result": []}, {"result": results}]
    return {"data": {"file": path, **data}, "annotations": submissions}


@pytest.mark.parametrize(
    "text",
    [
        "start,end,label\n62.5,70,sit down\n1.5,3,walk\n",
        "Monday\n\nClass;Onset;Offset\nwalk;1,5;3\n;;\nsit down;0:01:02,5;1:10\n",
        'Start Time (ms),end_ms,Activity\n1500,3000, walk\n62500,70000,"sit\ndown"\n',
        "onset\tduration\ttrial_type\n1.5\t1.5\twalk\n62.5\t7.5\tsit\xa0down\n",
        "startFrame,endFrame,label\n15,30,walk\n625,700,sit down\n",
        "Begin Time - hh:mm:ss.ms,End Time - ss.msec,label\n0:00:01.5,3,walk\n1:02.5,70,sit down",
        "file,start,end,label\nA.avi,1.5,3,walk\nb.mp4,0,9,run\nA.avi,62.5,70,sit down\n",
        "1,500000\t3,000000\twalk\n\\\t100.0\t200.0\n62.500000\t70.000000\tsit down\n",
        "1\n00:00:01,500 --> 00:00:03,000\n<i>walk</i>\n\n"
        "2\n00:01:02,500 --> 00:01:10,000\nsit\ndown\n",
        "Observation id,x\nTime offset (s),10\nTime,Subject,Behavior,Status\n11.5,a,walk,START\n"
        "13,a,walk,STOP\n72.5,a,sit down,START\n80,a,sit down,STOP\n",
        "Observation id,Behavior,Behavior type,Start (s),Stop (s),Media file name\n"
        "x,walk,STATE,1.5,3,C:\\a.mp4\nx,sit down,STATE,62.5,70,C:\\a.mp4\ny,run,STATE,0,9,b.mp4\n",
    ],
)
def test_text_formats_give_same_annotations(read_text, text):
    assert read_text(text, names=["a.mp4"], frame_rate=10).annotations == EXPECTED


def test_workbook_times_are_read_as_seconds(tmp_path):
    rows = [[timedelta(seconds=a), timedelta(seconds=b), label] for a, b, label in EXPECTED]
    write_workbook(tmp_path / "a.xlsx", {"Sheet": [["start", "end", "label"], *rows]})
    assert read_annotations(str(tmp_path / "a.xlsx"), "", None) == (EXPECTED, [])


def test_header_without_rows_means_no_events(directory):
    storage.write_bytes(f"{directory}/a.csv", b"start,end,label\n")
    assert read_annotations(f"{directory}/a.csv", "gestures", 5) == ([], [])
    with pytest.raises(UserError, match=r"^there is no such file"):
        read_annotations(f"{directory}/b.csv", "", 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("start,end,label\n1,2,\n", "none of its 1 annotation"),
        ("1,2,walk\n", "no header"),
        ("start,label\n1,walk\n", "no column for the end"),
        ("start,end,class,activity\n1,2,a,b\n", "could each be the label"),
        ("start (ms),end,label\n1,2,a\n", "only one of the columns"),
        ("start,end,label\n5,2,a\n", "row 2: end .2. puts the end before"),
        ("start,end,label\n1,5,2,5,a\n", "row 2 has 5 cells"),
        ("start,end,label\nnan,2,a\n", "row 2: start"),
        ("start,end,label\n0.000723,0.000741,a\n", "fraction of a day"),
        ("start,end,label\n1500,3000,a\n", "milliseconds or frames"),
        ("start_frame,end_frame,label\n1,2,a\n", "frame rate is unknown"),
        ("tier,start,end,label\nx,1,2,a\ny,1,2,b\n", "'x', 'y'.*annotations.tier.*--tier"),
        ("Time,Behavior,Status\n1,walk,START\n", "'walk' at 1 s has no stop"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><ANNOTATION_DOCUMENT>&b;</ANNOTATION_DOCUMENT>', "DOCTYPE"),
        (ELAN[:300], "not valid XML"),
        ('[{"audio": "a.wav", "label": []}]', "JSON-MIN"),
        ('{"observations": {"a": {"events": 3}}, "behaviors_conf": {}}', "observations.a.events"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(read_text, text, message):
    with pytest.raises(UserError, match=message):
        read_text(text)


def test_each_treatment_warns_with_count_and_example(read_text):
    rows = "0,10,sit\n4,5,cough\n20,20,clap\n30,34,run\n33,36,run\n40,41,\n98,103,lie\n110,111,lie"
    annotations, warnings = read_text(f"start,end,label\n{rows}")
    assert annotations == [
        (0, 4, "sit"),
        (4, 5, "cough"),
        (5, 10, "sit"),
        (19.75, 20.25, "clap"),
        (30, 36, "run"),
        (98, 100, "lie"),
    ]
    expected_starts = [
        "1 annotation(s) have no label and are omitted, such as the one at 40 s",
        "1 point event(s), such as 'clap' at 20 s",
        "2 annotation(s) reach past the recording's end at 100 s, such as 'lie' from 98 to 103 s",
        "2 annotation(s) overlap an earlier one, such as 'cough' from 4 to 5 s and 'sit'",
    ]
    for warning, start in zip(warnings, expected_starts, strict=True):
        assert warning.startswith(start)


@pytest.mark.parametrize("seed", range(30))
def test_each_instant_has_label_of_shortest_covering_range(read_text, seed):
    generator = random.Random(seed)
    starts = generator.choices(range(50), k=generator.randint(1, 15))
    ranges = [(start, start + generator.randint(1, 25), f"c{i}") for i, start in enumerate(starts)]
    rows = "".join(f"{start},{end},{label}\n" for start, end, label in ranges)
    annotations, _ = read_text(f"start,end,label\n{rows}", seconds=50)
    assert all(0 <= start < end <= 50 for start, end, _ in annotations)
    assert all(first.end <= second.start for first, second in pairwise(annotations))
    for second in range(50):
        covering = [(min(b, 50) - a, a, label) for a, b, label in ranges if a <= second < b]
        expected = [label for _, _, label in sorted(covering)[:1]]
        assert [label for a, b, label in annotations if a <= second < b] == expected


def test_elan_subdivisions_take_equal_parts(read_text):
    assert read_text(ELAN.format(origin=0), "phases") == ([(1, 3, "up"), (3, 5, "down")], [])
    shifted = read_text(ELAN.format(origin=2000), "parts")
    assert shifted.annotations == [(5, 6, "first"), (6, 7, "second")]
    with pytest.raises(UserError, match="2 tiers or observations: 'phases', 'parts'"):
        read_text(ELAN.format(origin=0))
    with pytest.raises(UserError, match="Did you mean 'phases'"):
        read_text(ELAN.format(origin=0), "phase")


def test_label_studio_task_is_selected_by_recording(read_text):
    timeline = {"ranges": [{"start": 1, "end": 25}], "timelinelabels": ["wave"]}
    series = {"start": "2.5", "end": 4, "instant": False, "timeserieslabels": ["run"]}
    export = json.dumps(
        [
            build_task(
                "/data/upload/1/0a1b2c3d-a.wav", "labels", [{"start": 1, "end": 2, "labels": ["x"]}]
            ),
            build_task("/data/local-files/?d=imu/b%20c.csv", "timeserieslabels", [series]),
            build_task("s3://bucket/d.mp4", "timelinelabels", [timeline]),
            build_task("e.mp4", "timelinelabels", [timeline], fps=50),
        ]
    )
    assert read_text(export, names=["a.wav"]) == ([(1, 2, "x")], [])
    assert read_text(export, names=["b c.csv"]) == ([(2.5, 4, "run")], [])
    assert read_text(export, names=["d.mp4"], frame_rate=25).annotations == [(0, 1, "wave")]
    assert read_text(export, names=["e.mp4"], frame_rate=25) == ([(0, 0.5, "wave")], [])
    with pytest.raises(UserError, match="'task 1/label', 'task 2/label'"):
        read_text(export, names=["other.wav"])


def test_tier_name_does_not_select_task_of_another_recording(read_text):
    labelled = build_task("a.wav", "labels", [{"start": 1, "end": 2, "labels": ["x"]}])
    export = json.dumps([labelled, build_task("b.wav", "labels", [])])
    assert read_text(export, "label", names=["b.wav"]) == ([], [])
    with pytest.raises(UserError, match="2 tiers"):
        read_text(export, names=["c.wav"])


def test_files_of_elan_and_boris_give_documented_ranges(real_data):
    def read_stated(location):
        path = f"{real_data}/annotation_files/{location}"
        return read_stated_annotations(path, "", (), None).annotations

    gestures = read_stated("elan_2.8.eaf#gestures")
    assert (len(gestures), gestures[0]) == (1197, (1.8, 2.4, "prep"))
    assert read_stated("elan_2.8.eaf#words-pos")
    assert read_stated("elan_2.8.eaf#words-timesub")
    tabular = read_stated("boris_tabular.csv")
    assert (len(tabular), tabular[0]) == (4, (3.3, 7.75, "s"))
    assert read_stated("boris_tabular.xlsx") == tabular
    assert read_stated("project.boris#observation #1") == tabular
    aggregated = read_stated("boris_aggregated.tsv")
    assert (len(aggregated), sum(start == end for start, end, _ in aggregated)) == (18, 8)
    assert read_stated("project.boris#observation #2") == aggregated
    with pytest.raises(UserError, match="12 tiers or observations"):
        read_stated("project.boris")


@pytest.mark.parametrize("suffix", [".eaf", ".csv", ".srt", ".vtt"])
def test_written_segments_are_read_back(tmp_path, suffix):
    expected = [(0, 1.234, '<b>&amp; "走"]]>'), (1.234, 3600.5, "=1+1")]
    segments = [Segment(*annotation, 0.9) for annotation in expected]
    path = str(tmp_path / f"out{suffix}")
    create_segment_writer(path, False)(Segments(segments, 4000, 2, 1))
    assert read_annotations(path, "", None) == (expected, [])


def test_written_elan_has_schema_order_and_resolvable_references(tmp_path):
    path = str(tmp_path / "out.eaf")
    create_segment_writer(path, False)(Segments([Segment(1, 2.5, "a\x00", 1)], 3, 2, 1))
    root = minidom.parse(path).documentElement
    tags = [node.tagName for node in root.childNodes if node.nodeType == node.ELEMENT_NODE]
    assert tags == ["HEADER", "TIME_ORDER", "TIER", "LINGUISTIC_TYPE"]
    assert root.getAttribute("VERSION") == "3.0"
    slots = {
        slot.getAttribute("TIME_SLOT_ID"): slot.getAttribute("TIME_VALUE")
        for slot in root.getElementsByTagName("TIME_SLOT")
    }
    [annotation] = root.getElementsByTagName("ALIGNABLE_ANNOTATION")
    assert slots[annotation.getAttribute("TIME_SLOT_REF2")] == "2500"


@pytest.mark.parametrize("suffix", [".eaf", ".csv", ".srt", ".vtt", ".json", ".png", ".svg"])
def test_every_format_accepts_no_segments(tmp_path, suffix):
    path = str(tmp_path / f"out{suffix}")
    create_segment_writer(path, False)(Segments([], 10, 2, 1))
    assert storage.exists(path)
    if suffix in (".eaf", ".csv", ".srt", ".vtt"):
        assert read_annotations(path, "", 10).annotations == []
