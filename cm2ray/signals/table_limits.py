"""The limits on a table's size, as stored and when expanded in memory."""

from cm2ray.errors import UserError

MAX_ROWS = 1_000_000
MAX_BYTES = 512 * 2**20
# The memory of a cell without its text.
CELL_BYTES = 8

_MIN_EXPANDED_BYTES = 4 * 2**20
_MAX_EXPANSION_RATIO = 1000


def check_file_size(file_bytes: int) -> None:
    if file_bytes > MAX_BYTES:
        raise UserError(f"it is larger than the limit for a table, {MAX_BYTES // 2**20} MB")


def check_row_count(row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise UserError(f"it has more than the limit of {MAX_ROWS:,} rows")


class ExpansionBudget:
    """Bounds the memory of a table whose file stores repeated or empty cells compactly."""

    def __init__(self, file_bytes: int) -> None:
        self._file_bytes = file_bytes
        proportional_bytes = max(_MAX_EXPANSION_RATIO * file_bytes, _MIN_EXPANDED_BYTES)
        self.max_bytes = min(proportional_bytes, MAX_BYTES)
        self._used_bytes = 0

    def consume_bytes(self, byte_count: int) -> None:
        self.require_bytes(byte_count)
        self._used_bytes += byte_count

    def require_bytes(self, byte_count: int) -> None:
        """Raise unless ``byte_count`` more bytes fit."""
        if self._used_bytes + byte_count > self.max_bytes:
            raise UserError(
                f"its cells expand to over {self.max_bytes // 2**20} MB, the limit for a table "
                f"of {self._file_bytes:,} bytes. Remove repeated long text and unused columns"
            )
