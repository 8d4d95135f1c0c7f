"""Records in the cache, such as a finished step's: JSON objects with a checksum."""

import json
from collections.abc import Mapping
from typing import Any

from cm2ray import storage


def write_record(uri: str, record: Mapping[str, Any]) -> None:
    plain_record = json.loads(storage.encode_json(record))
    storage.write_json(uri, plain_record | {"checksum": storage.compute_digest(plain_record)})


def read_record(uri: str) -> dict[str, Any] | None:
    """``None`` if the record is missing or corrupt. Records of format 1 have no checksum."""
    try:
        record = storage.read_json(uri)
        checksum = record.pop("checksum", None)
        if checksum in (None, storage.compute_digest(record)):
            return record
    except FileNotFoundError:
        return None
    except ValueError, TypeError, AttributeError:
        pass
    # A training worker skips every stage whose record exists.
    storage.remove(uri)
    return None
