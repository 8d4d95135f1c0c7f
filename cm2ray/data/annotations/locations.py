"""The names of annotation files, and the ``#TIER`` that may follow one."""

import re

# Files with these suffixes hold annotations or nothing that cm2ray reads.
TOOL_SUFFIXES = (".eaf", ".boris", ".json", ".srt", ".vtt", ".xlsx", ".xls", ".ods")
# Files with these suffixes may also be a sensor's recording.
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet")

_SUFFIX_PATTERN = "|".join(map(re.escape, TOOL_SUFFIXES + TABLE_SUFFIXES))
_LOCATION_WITH_TIER = re.compile(rf"(.*?(?:{_SUFFIX_PATTERN}))#(.*)", re.IGNORECASE)


def split_tier(location: str) -> tuple[str, str]:
    """Split at the first ``#`` after a suffix. A tier may have one too, as ``observation #1``."""
    if match := _LOCATION_WITH_TIER.fullmatch(location):
        return match[1], match[2].strip()
    return location, ""


def join_tier(uri: str, tier: str) -> str:
    return f"{uri}#{tier}" if tier else uri
