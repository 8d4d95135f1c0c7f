"""A column's header as a channel's name and unit."""

import re
import unicodedata
from functools import lru_cache

from cm2ray.signals.series import MAX_CHANNELS, Channel

_BRACKETS = re.compile(r"\(((?:[^()]|\([^()]*\))*)\)|\[([^\[\]]*)\]")
# What brackets hold in `acc (x)` or `joint[3]` is a part of the name.
_QUALIFIER = re.compile(r"[xyz]|\d+|left|right|roll|pitch|yaw", re.IGNORECASE)
# The spellings are those that remain after `_simplify_unit`.
_UNIT_SPELLINGS = {
    "s": "s sec secs second seconds",
    "ms": "ms msec millis millisecond milliseconds",
    "us": "us usec micros microsecond microseconds",
    "ns": "ns nsec nanos nanosecond nanoseconds",
    "min": "min mins minute minutes",
    "h": "h hr hour hours",
    "m": "m meter meters metre metres",
    "cm": "cm centimeter centimeters centimetre centimetres",
    "mm": "mm millimeter millimeters millimetre millimetres",
    "m/s": "m/s m/sec ms-1 mps",
    "km/h": "km/h kmh kph kmh-1 km/hr",
    "m/s^2": "m/s2 m/s/s ms-2 m/sec2 mps2 m/ss",
    "g": "g gs g's",
    "mg": "mg",
    "deg": "deg degree degrees",
    "deg/s": "deg/s dps deg/sec degs-1 degree/s degrees/s degrees/sec degrees/second",
    "rad": "rad radian radians",
    "rad/s": "rad/s rad/sec rads-1 radian/s radians/s radians/sec radians/second",
    "uT": "ut microtesla microteslas",
    "degC": "degc celsius degreesc",
    "Pa": "pa pascal",
    "hPa": "hpa mbar millibar",
    "kPa": "kpa",
    "V": "v volt volts",
    "mV": "mv millivolt millivolts",
    "uV": "uv microvolt microvolts",
    "N": "n newton newtons",
    "Hz": "hz hertz",
    "rpm": "rpm",
    "bpm": "bpm",
    "px": "px pixel pixels",
    "%": "% percent pct",
    "": "- a.u. au none unitless nounits n/a",
}
_UNITS = {
    spelling: unit for unit, spellings in _UNIT_SPELLINGS.items() for spelling in spellings.split()
}


def _simplify_unit(text: str) -> str:
    text = re.sub("[°º˚]", "deg", text.replace("℃", "degC"))
    text = unicodedata.normalize("NFKC", text).casefold()
    text = text.replace("μ", "u").replace("\u2212", "-")
    return re.sub(r"[\s_^*·⋅()\[\]{}]", "", text)


def is_known_unit(text: str) -> bool:
    return _simplify_unit(text) in _UNITS


def normalize_unit(text: str) -> str:
    """One spelling for each unit, such as ``m/s^2`` for ``m/s²``."""
    spelling = _simplify_unit(text)
    return _UNITS.get(spelling, spelling)


@lru_cache(MAX_CHANNELS)
def parse_channel(header: str) -> Channel:
    """``Gyroscope X (°/s)`` is the channel ``gyroscope_x`` with the unit ``deg/s``."""
    header = unicodedata.normalize("NFC", header).replace("\uff08", "(").replace("\uff09", ")")
    unit = ""
    for match in reversed(list(_BRACKETS.finditer(header))):
        content = (match[1] or match[2] or "").strip()
        if not _QUALIFIER.fullmatch(content):
            unit = normalize_unit(content)
            header = f"{header[: match.start()]} {header[match.end() :]}"
            break
    name = unicodedata.normalize("NFKC", header).casefold()
    return Channel(re.sub(r"[\W_]+", "_", name).strip("_"), unit)
