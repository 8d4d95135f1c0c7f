"""Transcripts: subtitles (SRT, WebVTT or ASS), or plain text that belongs to one clip."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.signals import speakers
from cm2ray.signals.spans import Span, UnreadableClipError
from cm2ray.signals.subtitles import Subtitle, parse_subtitles
from cm2ray.signals.text_encoding import decode_text

MAX_BYTES = 16 * 2**20

_SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
# As plain text, these would give every clip the entire file, with its times and markup.
_UNSUPPORTED_SUFFIXES = (".dfxp", ".json", ".lrc", ".sami", ".sbv", ".smi", ".sub", ".ttml")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


class Cue(NamedTuple):
    """Times are in seconds. For a sentence of plain text, they count sentences."""

    text: str
    start: float
    end: float


class Transcript(NamedTuple):
    """The cues that have text, with one entry for each in ``starts`` and ``ends``.

    ``sentence_count`` is ``None`` for subtitles. For plain text, it includes other speakers'.
    """

    texts: list[str]
    starts: np.ndarray
    ends: np.ndarray
    sentence_count: int | None

    def select_sentences(self, span: Span, steps: int) -> tuple[list[str], np.ndarray]:
        """The sentences of a clip, and ``(steps, sentences)`` weights that align them in time."""
        if self.sentence_count is not None:
            span = Span(0, self.sentence_count)
        indices = np.flatnonzero((self.ends > span.start) & (self.starts < (span.end or np.inf)))
        if not len(indices):
            return [], np.zeros((steps, 0), np.float32)
        starts, ends = self.starts[indices], self.ends[indices]
        edges = np.linspace(span.start, span.end or ends.max(), steps + 1)[:, None]
        active = (starts < edges[1:]) & (np.maximum(ends, starts + 1e-3) > edges[:-1])
        weights = active / active.sum(1, keepdims=True).clip(1)
        return [self.texts[index] for index in indices], weights.astype(np.float32)


def read_transcript(uri: str, speaker: str = "") -> Transcript:
    """With ``speaker``, other speakers' turns are left out, and so are all speakers' labels."""
    text = _read_text(uri)
    speaker = speakers.normalize_speaker(speaker)
    subtitles = parse_subtitles([line.strip() for line in text.splitlines()])
    sentence_count = None
    if subtitles is not None:
        cues = list(_convert_subtitles(subtitles, speaker))
    elif uri.lower().endswith(_SUBTITLE_SUFFIXES) and text.strip():
        raise UnreadableClipError("it has no line of times such as 00:00:01,000 --> 00:00:02,500")
    else:
        cues = list(_split_sentences(text, speaker))
        sentence_count = len(cues)
    cues = [cue for cue in cues if cue.text]
    starts = np.array([cue.start for cue in cues], float)
    ends = np.array([cue.end for cue in cues], float)
    return Transcript([cue.text for cue in cues], starts, ends, sentence_count)


def _read_text(uri: str) -> str:
    if uri.lower().endswith(_UNSUPPORTED_SUFFIXES):
        raise UnreadableClipError("its format is not supported; convert it to SRT, WebVTT or ASS")
    if (metadata := storage.get_metadata(uri)) is None or metadata.size > MAX_BYTES:
        raise UnreadableClipError(f"a transcript must be a file of at most {MAX_BYTES // 2**20} MB")
    try:
        text = decode_text(storage.read_bytes(uri))
    except UserError as error:
        raise UnreadableClipError(str(error)) from None
    # Concatenated files have a byte-order mark each, and DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a\0")
    if "\0" in text:
        raise UnreadableClipError("it is not text; give subtitles or plain text")
    return text


def _get_letter_case(name: str) -> str:
    tokens = name.split()
    if name.lower() == name.upper():
        return "none"
    if any(token[0].islower() for token in tokens):
        return "lower" if len(tokens) == 1 else "sentence"
    return "title"


def _build_name_filter(text: str, speaker: str) -> speakers.NameFilter:
    """Names are in capitals. If ``text`` writes ``speaker`` otherwise, so may the others be."""
    names = speakers.list_label_names(text) if speaker else set()
    spellings = [name for name in names if speakers.normalize_speaker(name) == speaker]
    letter_cases = {_get_letter_case(name) for name in spellings if not name.isupper()}
    return lambda name: name.isupper() or _get_letter_case(name) in letter_cases


def _convert_subtitles(subtitles: list[Subtitle], speaker: str) -> Iterator[Cue]:
    plain_texts = [speakers.remove_markup(subtitle.text) for subtitle in subtitles]
    is_name = _build_name_filter("\n".join(plain_texts), speaker)
    for subtitle, text in zip(subtitles, plain_texts, strict=True):
        if speaker:
            turns = speakers.split_subtitle_turns(subtitle.text, subtitle.actor, is_name)
            text = " ".join(turn.text for turn in turns if turn.speaker in ("", speaker))
        yield Cue(speakers.collapse_whitespace(text), subtitle.start, subtitle.end)


def _split_sentences(text: str, speaker: str) -> Iterator[Cue]:
    """Another speaker's sentence keeps its index, and has no text."""
    turns = speakers.split_labeled_turns(text, _build_name_filter(text, speaker))
    index = 0
    for turn in turns:
        for sentence in filter(None, _SENTENCE_END.split(turn.text)):
            if not speaker:
                sentence = f"{turn.label} {sentence}".strip()
            elif turn.speaker not in ("", speaker):
                sentence = ""
            yield Cue(sentence, index, index + 1)
            index += 1
