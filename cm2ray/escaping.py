"""Makes control characters in labels, column names and file names visible and inert."""

import re

_CONTROL_CHARACTER = re.compile(
    r"""[\x00-\x09\x0b-\x1f\x7f-\x9f]  # C0 except the newline, DEL and C1
    | [\u2028\u2029]                   # line and paragraph separators
    | [\u202a-\u202e\u2066-\u2069]     # bidirectional embeddings, overrides and isolates
    | [\ud800-\udfff]                  # the bytes of a file name that is not UTF-8
    | [\ufffe\uffff]                   # not allowed in XML
    """,
    re.VERBOSE,
)
_URI_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


def escape_control_characters(text: str) -> str:
    r"""Replace each control character except the newline with its Python escape, as in ``\x1b``."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def redact_uri_credentials(text: str) -> str:
    return _URI_CREDENTIALS.sub("***@", text)
