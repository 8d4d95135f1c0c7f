import time

import pytest

from cm2ray.signals.spans import Span, UnreadableClipError
from cm2ray.signals.transcripts import read_transcript

SRT = "1\n00:00:01,000 --> 00:00:02,500\nA: ¿qué\ntal?\n\n2\n00:00:03,000 --> 00:00:04,000\nB: 42\n"
ASS_HEADER = (
    "[Script Info]\nScriptType: v4.00+\n\n[Events]\n"
    "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
)
ASS = ASS_HEADER + (
    "Dialogue: 0,0:00:01.00,0:00:02.50,Default,,0,0,0,,{\\i1}A: ¿qué\\Ntal?{a remark}\n"
    "Comment: 0,0:00:02.00,0:00:03.00,Default,,0,0,0,,unused\n"
    "Dialogue: 0,0:00:02.00,0:00:03.00,Default,,0,0,0,,{\\p1}m 0 0 l 9 9\n"
    "Dialogue: 0,0:00:03.00,0:00:04.00,Default,,0,0,0,,B:\\h42\n"
)
WEBVTT = (
    "WEBVTT - title\nKind: captions\n\nSTYLE\n::cue { color: red }\n\n"
    "intro\n00:01.000 --> 00:02.50 align:start\nA: <c.red>¿qu&eacute;</c><00:00:02.000> tal?\n\n"
    "NOTE checked at\n00:00:02.000\n\nsecond cue\n00:03.000 --> 00:04.000\nB: 42\n"
)


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, speaker="", name="a.SRT"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_transcript(str(tmp_path / name), speaker)

    return write_and_read


def build_srt(*texts):
    return "\n".join(
        f"{n + 1}\n00:00:{n:02d},000 --> 00:00:{n + 1:02d},000\n{text}\n"
        for n, text in enumerate(texts)
    )


@pytest.mark.parametrize(
    "content",
    [
        SRT,
        SRT.replace("\n", "\r\n").encode("utf-8-sig"),
        SRT.replace("\n", "\r\r\n"),
        SRT.replace("\n2\n", "\n\ufeff2\n"),
        SRT.encode("utf-16"),
        SRT.replace("\n\n", "\n"),
        SRT.replace(",000", "").replace(",500", ".50"),
        SRT.replace("00:00:0", "0:0").replace(" --> ", "->"),
        SRT.replace("1\n00", "00").replace("2\n00", "00"),
        SRT.replace("tal?", '{\\an8}<font color="red"><i>tal?</i></font>'),
        "\n\n" + SRT.replace("\n\n", "\n \n\n") + "\n\n",
        WEBVTT,
        ASS,
        ASS.replace("Layer", "Marked").replace("Dialogue: 0", "Dialogue: Marked=0"),
    ],
)
def test_subtitles_are_parsed_in_common_formats_and_layouts(read, content):
    transcript = read(content)
    assert transcript.texts == ["A: ¿qué tal?", "B: 42"]
    assert (transcript.starts.tolist(), transcript.ends.tolist()) == ([1, 3], [2.5, 4])


@pytest.mark.parametrize(
    "text", ["42", "x < y > z", "left --> right", "from 1:00:00.5 to 2:00:00.5"]
)
@pytest.mark.parametrize("header", ["", "WEBVTT\n\n"])
def test_cue_text_that_resembles_syntax_is_kept(read, header, text):
    numbered = build_srt(text, text)
    unnumbered = numbered.replace("1\n00", "00").replace("\n2\n00", "\n00")
    for content in (numbered, unnumbered, numbered.replace("\n\n", "\n")):
        assert read(header + content).texts == [text, text]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (SRT.replace("00:00:04", "00:00:01"), "a.srt", "line 7"),
        (SRT.replace("00:00:04,000", "00:00:4x"), "a.srt", "line 7"),
        (SRT.replace("03,000 -->", "03,000"), "a.srt", "line 7"),
        (ASS.replace("0:00:04.00", "later"), "a.ass", "line 9"),
        (ASS[:-20], "a.ass", "line 9"),
        (ASS.replace("Start, End", "End, Start"), "a.ass", "standard order"),
        ("plain text", "a.srt", "no line of times"),
        ("0:00:01.000,0:00:02.000\nhello", "a.sbv", "convert it to SRT"),
        (build_srt("请在路口向左转").encode("gbk"), "a.srt", "as UTF-8"),
        (SRT.encode("cp1252"), "a.srt", "as UTF-8"),
    ],
)
def test_invalid_subtitles_raise_error_naming_cause(read, content, name, message):
    with pytest.raises(UnreadableClipError, match=message):
        read(content, name=name)


@pytest.mark.parametrize(
    ("texts", "speaker", "expected"),
    [
        (["GUEST: is it on?\nHOST: it is", "FLOOR MANAGER: quiet"], "host", ["it is"]),
        (["JOHN SMITH: one\ntwo", "JOHN: no"], "John Smith", ["one two"]),
        (["SPEAKER 1: one", "SPEAKER 2: no", "[SPEAKER 1]: two"], "SPEAKER 1", ["one", "two"]),
        (["- JOHN: one\n- MARY: no", ">> MARY: no - JOHN: two"], "JOHN", ["one", "two"]),
        (["MARY: So did I. JOHN: OK. MARY: no"], "JOHN", ["OK."]),
        (["<i>DR. LI (V.O.):</i> one", "O'NEIL: no"], "Dr. Li", ["one"]),
        (["PART.1: one", "PART.2: no", "ÉMILE: no"], "PART.1", ["one"]),
        (
            ["注意: 前方", "Note: a", "AT 10:30 SHARP"],
            "A",
            ["注意: 前方", "Note: a", "AT 10:30 SHARP"],
        ),
        (["Ann: one", "Bo Li: no", "Listen to me: two"], "ann", ["one", "Listen to me: two"]),
        (["张三\uff1a你好", "李四\uff1a再见"], "张三", ["你好"]),
        (
            ["<v.loud Ann>x &lt; y", "42", "<v Bo>no</v> <v Ann>two</v>"],
            "ANN",
            ["x < y", "42", "two"],
        ),
    ],
)
def test_speaker_filter_keeps_named_and_unattributed_text(read, texts, speaker, expected):
    assert read(build_srt(*texts), speaker).texts == expected


def test_ass_is_cut_by_time_and_filtered_by_name_field(read):
    content = ASS_HEADER + (
        "Dialogue: 0,0:00:03.00,0:00:05.00,Default,Ann,0,0,0,,well, open it\n"
        "Dialogue: 0,0:00:05.00,0:00:06.00,Default,Bo,0,0,0,,no\n"
        "Dialogue: 0,0:01:10.00,0:01:12.00,Default,Ann,0,0,0,,close it\n"
    )
    assert read(content, "ann").select_sentences(Span(0, 10, "seconds"), 4)[0] == ["well, open it"]


def test_cues_are_aligned_with_clip_steps(read):
    cues = [("early", 0, 1), ("A: one", 1, 3), ("B: two", 2, 4), ("late", 5, 6)]
    transcript = read("".join(f"0:0{start} --> 0:0{end}\n{text}\n\n" for text, start, end in cues))
    sentences, weights = transcript.select_sentences(Span(1, 5, "seconds"), 4)
    assert sentences == ["A: one", "B: two"]
    assert weights.tolist() == [[1, 0], [0.5, 0.5], [0, 1], [0, 0]]
    assert transcript.select_sentences(Span(4, 5, "seconds"), 4)[0] == []


def test_speaker_turn_in_plain_text_lasts_until_next_speaker(read):
    content = "A: How is\nit?\nB: Fine. I hate it.\nA: Oh. Well"
    sentences, weights = read(content, "A", "a.txt").select_sentences(Span(7, 9, "seconds"), 5)
    assert sentences == ["How is it?", "Oh.", "Well"]
    assert weights.sum(1).tolist() == [1, 0, 0, 1, 1]
    assert read(content, "", "a.txt").texts[1:3] == ["B: Fine.", "B: I hate it."]


@pytest.mark.parametrize("unit", ["<v ", "<i ", "{\\", "1", " ", "A. ", "&a", "- ", "1:"])
def test_long_cue_is_read_in_linear_time(read, unit):
    start = time.process_time()
    read(build_srt(f"x{unit * 30_000}x"), "A")
    assert time.process_time() - start < 2
