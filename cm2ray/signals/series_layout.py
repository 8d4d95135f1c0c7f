"""The layout of a time series in a text file, from its first lines: separator, header and units."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from cm2ray.signals.channel_names import is_known_unit, normalize_unit, parse_channel
from cm2ray.signals.numbers import find_decimal_marks
from cm2ray.signals.series import MAX_CHANNELS, Channel
from cm2ray.signals.series_cells import is_missing, is_number, is_text, resembles_number
from cm2ray.signals.series_columns import (
    SAMPLED_ROW_COUNT,
    ColumnRoles,
    NoSeriesError,
    assign_roles,
    require_channel_count,
)
from cm2ray.signals.spans import UnreadableClipError

# This separator stands for any run of spaces and tabs.
WHITESPACE = " "

# Commas and spaces also occur inside numbers and dates, so they are tried last.
_SEPARATOR_GROUPS = (("\t", ";", "|"), (",", WHITESPACE))
_MAX_HEAD_LINES = 400
_PROBE_COUNT = 4
# A spreadsheet's errors, such as #N/A and #DIV/0!, start no comment.
_COMMENT = re.compile(r'[ "]*(?://|%|#(?!N/A|[A-Z/0]+[!?]))')
_FIRST_COLUMN_NAME = re.compile(r"t\b|time|date|frame|sample|index", re.IGNORECASE)
_SAMPLE_RATE = re.compile(
    r"(?<![a-z])(?:(?:sampl(?:e|ing)|update|frame|data)[ _]?(?:rate|freq(?:uency)?)|fs|fps)"
    r"(?:\W*hz)?[\s:=,;\"')\]]*(?P<rate>\d+(?:[.,]\d+)?)\s*(?P<unit>[a-z]*)",
    re.IGNORECASE,
)
_HERTZ_BY_UNIT = {"": 1, "hz": 1, "fps": 1, "sps": 1, "samples": 1, "khz": 1000}


class TextLayout(NamedTuple):
    """The samples start at the line with the index ``data_index``, and have ``cell_count`` cells.

    ``header_lines`` may occur again where two files were joined.
    """

    separator: str
    decimal_marks: set[str]
    data_index: int
    cell_count: int
    header_lines: set[str]
    columns: list[Channel]
    roles: ColumnRoles
    text_indices: set[int]
    sample_rate: float | None


class _Line(NamedTuple):
    line_index: int
    text: str


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def split_line(line: str, separator: str) -> list[str]:
    if '"' in line:
        if separator == WHITESPACE:
            line = line.replace("\t", " ").strip()
        reader = csv.reader([line.replace("\n", " ")], delimiter=separator, skipinitialspace=True)
        return [cell.strip() for cell in next(reader)]
    if separator == WHITESPACE:
        return line.split()
    return list(map(str.strip, line.split(separator)))


def _count_filled(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    count = len(cells)
    while count and not cells[count - 1]:
        count -= 1
    return count


def _score_separator(separator: str, probes: list[str]) -> float:
    """The sum over the lines of the fraction of cells that hold a number or a time."""
    score = 0.0
    for line in probes:
        cells = split_line(line, separator)
        present_cells = [cell for cell in cells[:16] if not is_missing(cell)]
        if len(cells) > 1 and any(map(is_number, present_cells)):
            score += sum(not is_text(cell) for cell in present_cells) / len(present_cells)
    return score


def _choose_separator(probes: list[str]) -> str:
    for group in _SEPARATOR_GROUPS:
        separators = [mark for mark in group if any(mark in line.strip(" ") for line in probes)]
        scores = {separator: _score_separator(separator, probes) for separator in separators}
        if any(scores.values()):
            return max(scores, key=scores.__getitem__)
    # The table has one column, or no numbers yet because tracking is lost.
    separators = [mark for mark in chain(*_SEPARATOR_GROUPS) if mark in probes[0].strip(" ")]
    return next(iter(separators), ",")


def _is_time_or_nan(cell: str) -> bool:
    return bool(cell) and not is_text(cell)


def _find_numeric_indices(probes: list[list[str]]) -> list[int]:
    columns = zip_longest(*probes, fillvalue="")
    return [index for index, cells in enumerate(columns) if any(map(is_number, cells))] or [0]


def _find_data_position(lines: list[_Line], separator: str, probes: list[list[str]]) -> int:
    """The position in ``lines`` of the first row that has numbers where ``probes`` have them."""
    numeric_indices = _find_numeric_indices(probes)
    has_numbers = any(map(is_number, chain(*probes)))
    is_value = is_number if has_numbers else _is_time_or_nan
    min_count = min(map(_count_filled, probes))
    for position, line in enumerate(lines):
        cells = split_line(line.text, separator)
        numeric_cells = [cells[index] for index in numeric_indices if index < len(cells)]
        is_long_enough = len(cells) >= min_count
        if is_long_enough and any(map(is_value, cells)) and not any(map(is_text, numeric_cells)):
            return position
    raise NoSeriesError("it has no rows of numbers")


def _split_header(line: str, separator: str, cell_count: int) -> list[str]:
    cells = split_line(line, separator)
    if separator != WHITESPACE or len(cells) == cell_count:
        return cells
    padded_cells = re.split(r"\s{2,}|\t", line.strip())
    if len(padded_cells) == cell_count:
        return padded_cells
    return re.findall(r"\S+(?:\s+(?:\([^)]*\)|\[[^\]]*\]))?", line)


def _is_names_row(cells: list[str], numeric_indices: list[int]) -> bool:
    """Whether names stand above most columns of numbers. A row with a corrupt cell has none."""
    candidates = [cells[index] for index in numeric_indices if index < len(cells) and cells[index]]
    candidates = candidates or list(filter(None, cells))
    name_count = sum(is_text(cell) and not resembles_number(cell) for cell in candidates)
    # The channels may be named by numbers, such as wavelengths.
    return 2 * name_count > len(candidates) or _FIRST_COLUMN_NAME.match(cells[0]) is not None


def _is_units_row(cells: list[str]) -> bool:
    filled_cells = list(filter(None, cells))
    unit_count = sum(is_known_unit(cell) or cell[0] in "([" for cell in filled_cells)
    return 2 * unit_count >= len(filled_cells)


def _is_index_row(cells: list[str], next_cells: list[str]) -> bool:
    """pandas names the columns of an array 0, 1, 2, after an empty cell above its index."""
    names = cells if cells[0] else cells[1:]
    if names != [str(index) for index in range(len(names))]:
        return False
    return not cells[0] or (len(names) > 1 and not all(map(str.isdigit, next_cells)))


def _join_group_names(groups: list[str], names: list[str]) -> list[str]:
    """Motion capture writes a marker's name once, above its X, Y and Z."""
    joined_names = []
    group = ""
    for cell, name in zip_longest(groups[: len(names)], names, fillvalue=""):
        group = cell or group
        joined_names.append(f"{group} {name}" if name else "")
    return joined_names


def _parse_header_rows(rows: list[list[str]]) -> list[Channel]:
    """The last of ``rows`` has the names, or the units of the names above it."""
    units: list[str] = []
    if len(rows) > 1 and _is_units_row(rows[-1]) and len(rows[-2]) >= _count_filled(rows[-1]):
        *rows, units = rows
    names = rows[-1]
    filled_names = list(filter(None, names))
    if len(set(filled_names)) < len(filled_names) and len(rows) > 1 and any(rows[-2][1:]):
        names = _join_group_names(rows[-2], names)
    columns = list(map(parse_channel, names))
    for index, unit in enumerate(units[: len(columns)]):
        columns[index] = Channel(columns[index].name, columns[index].unit or normalize_unit(unit))
    return columns


def _find_commented_header(lines: Sequence[str], separator: str, cell_count: int) -> list[Channel]:
    """NumPy's ``savetxt`` writes the header as a comment."""
    comment = next((line for line in reversed(lines) if line.strip()), "")
    if is_comment(comment) and ": " not in comment:
        cells = _split_header(comment.lstrip("#/% "), separator, cell_count)
        if _count_filled(cells) == cell_count and not any(map(is_number, cells)):
            return list(map(parse_channel, cells))
    return []


def _find_header(
    preamble: list[_Line], separator: str, probes: list[list[str]]
) -> tuple[list[Channel], int]:
    """The columns, and the number of lines of ``preamble`` before the samples."""
    if not preamble:
        return [], 0
    cell_count = max(map(_count_filled, probes))
    numeric_indices = _find_numeric_indices(probes)
    rows = [_split_header(line.text, separator, cell_count) for line in preamble]
    data_position = len(rows)
    for position, cells in reversed(list(enumerate(rows))):
        # `1,5` under a single name is a decimal comma, so that name is no title.
        is_title = _count_filled(cells) == 1 and cell_count > (2 if separator == "," else 1)
        if is_title or _SAMPLE_RATE.match(" ".join(cells)):
            continue
        if _is_names_row(cells, numeric_indices):
            return _parse_header_rows(rows[: position + 1]), position + 1
        # This row is a corrupt sample, which the parser reports.
        data_position = position
    return [], data_position


def _find_sample_rate(lines: Sequence[str]) -> float | None:
    for match in filter(None, map(_SAMPLE_RATE.search, lines)):
        if factor := _HERTZ_BY_UNIT.get(match["unit"].lower()):
            return float(match["rate"].replace(",", ".")) * factor or None
    return None


def _choose_decimal_marks(rows: list[list[str]], separator: str, text: str) -> set[str]:
    if "," not in text or (separator == "," and '"' not in text):
        return {"."}
    marks = find_decimal_marks(cell for row in rows for cell in row if is_number(cell))
    # Spreadsheets separate cells by semicolons in the locales that have a decimal comma.
    return marks or ({","} if separator == ";" else {"."})


def _fit_columns(
    columns: list[Channel], rows: list[list[str]], separator: str, line_number: int
) -> list[Channel]:
    """Account for rows that have more or fewer cells than the header has names."""
    [(filled_count, _)] = Counter(map(_count_filled, rows)).most_common(1)
    name_count = _count_filled([name or unit for name, unit in columns])
    has_row_numbers = all(row[0] == str(number) for number, row in enumerate(rows, 1))
    if filled_count == name_count + 1 and has_row_numbers:
        # R writes no header above its row numbers.
        return [Channel(""), *columns]
    if filled_count > len(columns) or (separator == WHITESPACE and filled_count != name_count):
        raise UnreadableClipError(
            f"its header has {name_count} names, but line {line_number} has {filled_count} cells. "
            "Start a title with #, and do not use the separator inside a name or a number"
        )
    return columns[: max(name_count, filled_count)]


def detect_layout(head: list[str]) -> TextLayout:
    """``head`` has the first lines of a file."""
    content_lines = (
        _Line(index, text)
        for index, text in enumerate(head)
        if text.strip(' \t,;|"') and not is_comment(text)
    )
    lines = list(islice(content_lines, _MAX_HEAD_LINES))
    # The last line may be truncated, and the first half may be a preamble.
    candidates = lines[len(lines) // 2 : -1] or lines[-1:]
    probe_texts = [line.text for line in candidates[:: len(candidates) // _PROBE_COUNT or 1]]
    if not probe_texts:
        raise UnreadableClipError("it is empty")
    separator = _choose_separator(probe_texts)
    probes = [split_line(text, separator) for text in probe_texts]
    if len(probes[0]) > 2 * MAX_CHANNELS:
        require_channel_count(len(probes[0]))
    position = _find_data_position(lines, separator, probes)
    cell_count = max(map(_count_filled, probes))
    columns, header_end = _find_header(lines[:position], separator, probes)
    if not columns and _is_index_row(split_line(lines[position].text, separator), probes[-1]):
        columns = list(map(parse_channel, split_line(lines[position].text, separator)))
        header_end = position + 1
    sampled_lines = lines[header_end:][:SAMPLED_ROW_COUNT]
    rows = [split_line(line.text, separator) for line in sampled_lines]
    if not rows:
        raise UnreadableClipError("it has no samples")
    data_index = sampled_lines[0].line_index
    if columns:
        data_index = lines[header_end - 1].line_index + 1
    columns = columns or _find_commented_header(head[:data_index], separator, cell_count)
    has_header = bool(columns)
    if has_header:
        columns = _fit_columns(columns, rows, separator, sampled_lines[0].line_index + 1)
    else:
        cell_count = max(map(_count_filled, rows + probes))
        columns = [Channel(str(index)) for index in range(cell_count)]
    cells_by_column = list(zip_longest(*rows, fillvalue=""))
    cells_by_column += [("",)] * (len(columns) - len(cells_by_column))
    roles = assign_roles(columns, lambda index: list(cells_by_column[index]), has_header)
    other_indices = {*roles.time_indices, *filter(None, [roles.counter_index]), 0}
    text_indices = {
        index
        for index in other_indices.difference(roles.channel_indices)
        if not any(map(is_number, cells_by_column[index]))
    }
    sampled_text = "".join(line.text for line in sampled_lines + candidates[:SAMPLED_ROW_COUNT])
    return TextLayout(
        separator=separator,
        decimal_marks=_choose_decimal_marks(rows + probes, separator, sampled_text),
        data_index=data_index,
        cell_count=max(len(columns), len(probes[0])),
        header_lines={line.text.strip() for line in lines[:header_end]},
        columns=columns,
        roles=roles,
        text_indices=text_indices,
        sample_rate=_find_sample_rate(head[:data_index]),
    )
