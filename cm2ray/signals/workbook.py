"""Reading the sheets of an Excel or OpenDocument workbook as rows of text."""

import json
import subprocess
import sys

from cm2ray.errors import UserError
from cm2ray.signals import table_limits
from cm2ray.signals.csv_format import NumberedRow, unescape_formulas
from cm2ray.signals.table_limits import ExpansionBudget

# The first bytes of a ZIP archive (.xlsx, .ods) and of a compound file (.xls).
SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_sheets(content: bytes, budget: ExpansionBudget) -> dict[str, list[NumberedRow]]:
    """The rows that have a cell, for each visible sheet.

    calamine allocates each sheet's entire bounding box and aborts its process if that fails. So it
    runs in a child process with a memory limit.
    """
    from cm2ray.signals import workbook_worker

    limits = [str(budget.max_bytes), str(table_limits.CELL_BYTES)]
    command = [sys.executable, "-P", workbook_worker.__file__, *limits]
    process = subprocess.run(command, input=content, capture_output=True)
    if process.returncode < 0 or process.returncode == workbook_worker.SIZE_EXIT_STATUS:
        raise UserError(
            "its sheets expand beyond the limit for a file of this size. Delete repeated long "
            "text, and any cells far below or to the right of the table"
        )
    if process.returncode:
        error_output = process.stderr.decode(errors="replace").strip()
        _, _, last_line = error_output.rpartition("\n")
        raise UserError(last_line)
    return {
        name: [(number, unescape_formulas(cells)) for number, cells in rows]
        for name, rows in json.loads(process.stdout).items()
    }
