"""The spellings of a class: equivalent forms, and probable typing errors."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

FORMULA_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"}

# Three zeros could be a group of thousands.
_INTEGER = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:[.,]00?)?")
_LINE_BREAK = re.compile(r"[\r\n]")
_MIN_COMPARED_LENGTH = 4
_MAX_COMPARED_LENGTH = 80
# In a label of this length, a missing letter seldom gives another word.
_LONG_LABEL_LENGTH = 7
# A label is rare if a similar one has this many times its clips.
_RARITY_RATIO = 3


def normalize_text(text: str) -> str:
    """Unify Unicode forms and non-breaking spaces, which differ on macOS and in web pages."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def normalize_label(label: str) -> str:
    """One form for a label that is wrapped over lines, and for an integer with a zero fraction."""
    if match := _INTEGER.fullmatch(label):
        return match[1]
    return _join_lines(label)


def _join_lines(label: str) -> str:
    return " ".join(filter(None, map(str.strip, _LINE_BREAK.split(label))))


def find_clean_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Replacements for a column's labels. ``1.0`` stays if other labels are no integers."""
    distinct_labels = set(labels) - {""}
    are_integers = all(map(_INTEGER.fullmatch, distinct_labels))
    clean_label = normalize_label if are_integers else _join_lines
    spellings = {label: clean_label(label) for label in distinct_labels}
    return {label: spelling for label, spelling in spellings.items() if spelling != label}


def find_class_spellings(labels: Iterable[str], classes: Iterable[str]) -> dict[str, str]:
    """Replacements for the labels that a model's ``classes`` spell otherwise, as 1 and 1.0."""
    class_names = sorted(classes)
    class_by_form = {normalize_label(name): name for name in class_names}
    forms = {label: normalize_label(label) for label in set(labels).difference(class_names)}
    return {label: class_by_form[form] for label, form in forms.items() if form in class_by_form}


class SimilarLabels(NamedTuple):
    label: str
    more_common_label: str


def find_similar_labels(clip_counts: Mapping[str, int]) -> Iterator[SimilarLabels]:
    """Labels that differ by punctuation, by accents or by one typing error, but not by a number.

    Classes such as ``walk`` and ``talk`` also differ by one letter. So a changed letter counts
    only if one of the two labels is rare.
    """
    labels_by_key: dict[str, str] = {}
    # Each key with one letter replaced by "?" or removed, and the most common label that gives it.
    labels_by_substitution: dict[str, str] = {}
    labels_by_deletion: dict[str, str] = {}
    for label in sorted(clip_counts, key=lambda label: -clip_counts[label]):
        key = _build_comparison_key(label)
        if not _MIN_COMPARED_LENGTH - 1 <= len(key) <= _MAX_COMPARED_LENGTH:
            continue
        indices = [index for index, character in enumerate(key) if _is_cased_letter(character)]
        deletions = [key[:index] + key[index + 1 :] for index in indices]
        substitutions = [f"{key[:index]}?{key[index + 1 :]}" for index in indices]
        likely = _look_up_labels([key, *_list_transpositions(key, indices)], labels_by_key)
        resized = _look_up_labels(deletions, labels_by_key) + _look_up_labels(
            [key], labels_by_deletion
        )
        if len(key) >= _LONG_LABEL_LENGTH:
            likely += resized
        for other in resized + _look_up_labels(substitutions, labels_by_substitution):
            if clip_counts[other] >= _RARITY_RATIO * clip_counts[label]:
                likely.append(other)
        if likely:
            yield SimilarLabels(label, likely[0])
        labels_by_key.setdefault(key, label)
        for deletion, substitution in zip(deletions, substitutions, strict=True):
            labels_by_deletion.setdefault(deletion, label)
            labels_by_substitution.setdefault(substitution, label)


def _is_cased_letter(character: str) -> bool:
    """Unlike a digit or a Chinese character, such a letter has no meaning by itself."""
    return character.islower()


def _build_comparison_key(label: str) -> str:
    """The label without case and accents, and without the punctuation between its words."""
    text = unicodedata.normalize("NFKD", label).casefold()
    text = re.sub(r"[\u0300-\u036f]", "", text)
    # Punctuation before a digit stays, as in 1.5 and -15.
    text = re.sub(r"[\s_.,;:'\u2019-](?!\d)", "", text)
    return unicodedata.normalize("NFC", text)


def _list_transpositions(key: str, letter_indices: list[int]) -> list[str]:
    if len(key) < _MIN_COMPARED_LENGTH:
        return []
    return [
        key[:index] + key[index + 1] + key[index] + key[index + 2 :]
        for index, next_index in pairwise(letter_indices)
        if next_index == index + 1
    ]


def _look_up_labels(keys: Iterable[str], labels_by_key: Mapping[str, str]) -> list[str]:
    return [labels_by_key[key] for key in keys if key in labels_by_key]
