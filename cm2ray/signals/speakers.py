"""Splitting a transcript's text into the turns of its speakers."""

import html
import re
from collections.abc import Callable
from typing import NamedTuple

_MARKUP = re.compile(
    r"<rt>[^<>]*</rt>|</?(?:[biusvc]|br|em|strong|span|font|lang|ruby|rt)(?:[\s./][^<>]*)?>"
    r"|<\d[\d:.]*>|\{\\[^{}]*\}",
    re.IGNORECASE,
)
_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w+;")
# The group is the name, which a closing tag lacks.
_VOICE_TAG = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>|</v>")
# Only a title or an initial ends in a period, so that a name does not span two sentences.
_NAME_TOKEN = r"(?:(?i:mrs?|ms|dr|prof|sgt|\w|\w\.\w)\.|[\w#][\w.'\u2019&/-]{0,30}(?<!\.))"
# A label begins a line, or follows a sentence or a dash. Its name may have brackets and a remark.
_LABEL = re.compile(
    r"(?:(?:^|(?<=[.!?…] )|(?<=[。\uff01\uff1f]))(?:(?:[-–—]|>>) ?)?|(?<= )(?:[-–—]|>>) ?)"
    rf"\[?(?P<name>(?=[^\W\d]){_NAME_TOKEN}(?: {_NAME_TOKEN}){{0,3}})\]?"
    r"(?: ?[(\[][^()\[\]\n]{1,40}[)\]])? ?[:\uff1a](?!//|(?<=\d:)\d)",
    re.MULTILINE,
)

NameFilter = Callable[[str], bool]


class Turn(NamedTuple):
    """``speaker`` is case-folded, and empty if unknown. ``label`` is the text that named it."""

    speaker: str
    label: str
    text: str


def remove_markup(text: str) -> str:
    text = _MARKUP.sub("", _LINE_BREAK.sub("\n", text))
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def normalize_speaker(name: str) -> str:
    return collapse_whitespace(name).casefold()


def list_label_names(text: str) -> set[str]:
    """What stands before a colon where a speaker's name could."""
    return {label["name"] for label in _LABEL.finditer(_normalize_lines(text))}


def split_subtitle_turns(text: str, actor: str, is_name: NameFilter) -> list[Turn]:
    """``text`` has markup. Voice tags name its speakers, or else labels, or else ``actor``."""
    first_text, *voices_and_texts = _VOICE_TAG.split(text)
    turns = []
    for turn in split_labeled_turns(remove_markup(first_text), is_name):
        turns.append(turn._replace(speaker=turn.speaker or normalize_speaker(actor)))
    for voice, voice_text in zip(voices_and_texts[::2], voices_and_texts[1::2], strict=True):
        speaker = normalize_speaker(html.unescape(voice or ""))
        turns.append(Turn(speaker, "", collapse_whitespace(remove_markup(voice_text))))
    return turns


def split_labeled_turns(text: str, is_name: NameFilter) -> list[Turn]:
    """A turn lasts from a label, such as ``JOHN:``, to the next one."""
    text = _normalize_lines(text)
    turns = []
    speaker = label = ""
    turn_start = position = 0
    while match := _LABEL.search(text, position):
        if not is_name(match["name"]):
            # In "So did I. MARY:", the name starts later.
            position = match.start("name") + 1
            continue
        turns.append(Turn(speaker, label, collapse_whitespace(text[turn_start : match.start()])))
        speaker = normalize_speaker(match["name"])
        label = match[0]
        turn_start = position = match.end()
    return [*turns, Turn(speaker, label, collapse_whitespace(text[turn_start:]))]


def _normalize_lines(text: str) -> str:
    return "\n".join(map(collapse_whitespace, text.splitlines()))
