"""Finding a manifest's columns of splits, subjects and origins, whose names vary."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from functools import cache

from cm2ray import storage
from cm2ray.data.rows import Clip
from cm2ray.data.splits import SPLIT_NAMES
from cm2ray.errors import UserError
from cm2ray.signals.recordings import get_recording_metadata
from cm2ray.signals.table import Table

NUMBERED_SPLIT = re.compile(r"split_?\d+")

_SPLIT_HEADER = re.compile(
    r"(.*_)?splits?(_.*)?|subset|partition|fold|(is_?)?(train|training|val|test|holdout)"
)
_PERSON_TERMS = (
    "subject|subj|participant|person|performer|actor|volunteer|patient|signer|speaker|driver|"
    "operator|worker|player|athlete|user"
)
_SUBJECT_HEADER = re.compile(
    rf"(id_)?(?P<term>{_PERSON_TERMS})s?[_.]*(id|no|nr|num|number|name|code|idx|index|#)?\.?"
)
_ORIGIN_TOKENS = {"source", "src", "origin", "original", "orig", "parent", "provenance", "from"}
_ORIGIN_TOKENS |= {"uncut", "untrimmed"}
# A header of only these tokens says nothing about a sensor.
_GENERIC_TOKENS = {"file", "filename", "name", "id", "video", "clip", "recording", "session"}
_GENERIC_TOKENS |= {"take", "raw", "full", "youtube", "url", "note", "notes", "comment"}


def _get_cells(clips: Sequence[Clip], column: str) -> list[str]:
    return [clip.extra[column] for clip in clips]


def find_split_column(clips: Sequence[Clip], columns: Collection[str]) -> str | None:
    """The one of ``columns`` whose cells mostly say train, val or test, under any name."""

    def holds_splits(column: str) -> bool:
        cells = [cell.casefold() for cell in _get_cells(clips, column) if cell]
        return 2 * sum(cell in SPLIT_NAMES for cell in cells) > len(cells)

    candidates = list(filter(holds_splits, columns))
    if len(candidates) > 1:
        raise UserError(
            f"the columns {', '.join(map(repr, candidates))} all hold splits. Rename the one to "
            "use to 'split', or all of them to 'split_0', 'split_1' and so on"
        )
    if candidates:
        return candidates[0]
    for column in columns:
        if _SPLIT_HEADER.fullmatch(column) and any(_get_cells(clips, column)):
            raise UserError(
                f"the column {column!r} looks like a split, but does not hold train, val or test. "
                "Add a column 'split' with those values; if it is no split, rename it"
            )
    return None


def find_subject_column(clips: Sequence[Clip], columns: Collection[str]) -> str | None:
    """The one of ``columns`` that identifies people, such as ``subject_id`` or ``participant``."""
    labels = [clip.label for clip in clips]
    terms = {}
    for column in columns:
        match = _SUBJECT_HEADER.fullmatch(column)
        cells = _get_cells(clips, column) if match else []
        # A model may have people as its classes. Each class must then be in every split.
        if match and any(cells) and cells != labels:
            terms[column] = match["term"]
    candidates = [column for column, term in terms.items() if term == "subject"] or list(terms)
    if not candidates:
        return None
    combinations = set(zip(*(_get_cells(clips, column) for column in candidates), strict=True))
    if any(len(set(cells)) < len(combinations) for cells in zip(*combinations, strict=True)):
        raise UserError(
            f"the columns {', '.join(map(repr, candidates))} could each identify the subject, and "
            "they disagree. Rename the right one to 'subject'"
        )
    return candidates[0]


def find_origin_columns(
    table: Table, file_columns: Sequence[str], resolve: Callable[[str], str]
) -> list[str]:
    """Those of ``file_columns`` that only record where each clip came from.

    Such a column has a name like ``source_video``, or has a name like ``file_name`` and names no
    existing file. Some other column must name existing files.
    """

    @cache
    def has_existing_files(column: str) -> bool:
        cells = table.sample_cells(table.columns.index(column))
        paths = [cell for cell in cells if len(cell) < 255 and "://" not in cell]
        paths += filter(storage.is_remote, cells)
        metadata, _ = get_recording_metadata(map(resolve, paths))
        return any(metadata.values())

    def records_origin(column: str) -> bool:
        tokens = set(re.findall(r"[^\W\d_]+", column))
        if tokens & _ORIGIN_TOKENS:
            return True
        is_generic = column != "video" and bool(tokens) and tokens <= _GENERIC_TOKENS
        return is_generic and not has_existing_files(column)

    if len(file_columns) < 2:
        return []
    origin_columns = list(filter(records_origin, file_columns))
    sensor_columns = [column for column in file_columns if column not in origin_columns]
    if origin_columns and any(map(has_existing_files, sensor_columns)):
        return origin_columns
    return []


def normalize_subject(subject: str) -> str:
    """One key for ``s1``, ``S1``, ``s_01`` and ``S 1``, and one for ``7`` and ``7.0``."""
    text = unicodedata.normalize("NFKC", subject).casefold()
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", text)
    tokens = re.findall(r"\d+|[^\d\s_-]+", text)
    return " ".join(token.lstrip("0") or "0" for token in tokens)


def unify_subjects(clips: Sequence[Clip]) -> list[str]:
    """Give all clips of a subject one spelling of its name. Returns a note if any changed."""
    spellings: dict[str, list[str]] = {}
    for subject in sorted({clip.subject for clip in clips} - {""}):
        spellings.setdefault(normalize_subject(subject), []).append(subject)
    merged = [names for names in spellings.values() if len(names) > 1]
    if not merged:
        return []
    replacements = {name: names[-1] for names in merged for name in names}
    for clip in clips:
        clip.subject = replacements.get(clip.subject, clip.subject)
    example = " and ".join(map(repr, merged[0]))
    return [
        f"{len(merged)} subject(s) have several spellings, such as {example}. Each counts once."
    ]
