"""What a model was trained on, as salted hashes, so that no later test uses the same data."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import safetensors.numpy

from cm2ray.data.columns import normalize_subject
from cm2ray.data.overlaps import OverlapIndex
from cm2ray.signals.recordings import Source
from cm2ray.signals.spans import Span

# val chooses the epoch and the calibration, so it shapes a model as train does.
_RECORDED_SPLITS = ("train", "val")

Usage = Literal["train", "val"]
# A clip's source, with the fingerprint of its recording.
Content = tuple[str, Source]


def _hash_text(salt: bytes, text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8, key=salt).hexdigest()


def encode_training_record(
    salt: bytes, subjects: Iterable[tuple[str, str]], contents: Iterable[tuple[str, Content]]
) -> bytes:
    """Serialize one run's subjects and contents, each paired with its split."""
    hashes: dict[str, dict[str, set]] = {
        split: {"subjects": set(), "spans": set()} for split in _RECORDED_SPLITS
    }
    for split, subject in set(subjects):
        if split in hashes and subject:
            hashes[split]["subjects"].add(_hash_text(salt, normalize_subject(subject)))
    for split, (fingerprint, source) in contents:
        if split in hashes:
            start, end, unit = source.span
            hashes[split]["spans"].add((_hash_text(salt, fingerprint), start, end or 0, unit))
    content = json.dumps(hashes, default=sorted, separators=(",", ":")).encode()
    tensors = {"salt": np.frombuffer(salt, np.uint8), "hashes": np.frombuffer(content, np.uint8)}
    return safetensors.numpy.save(tensors)


@dataclass(frozen=True)
class _RecordedSplit:
    usage: Usage
    salt: bytes
    subjects: set[str]
    spans: OverlapIndex[bool]


class TrainingHistory:
    """The training records of all the runs that made a model."""

    def __init__(self, records: Sequence[bytes] = ()) -> None:
        self._splits = []
        for record in records:
            tensors = safetensors.numpy.load(record)
            for usage, hashes in json.loads(tensors["hashes"].tobytes()).items():
                spans = OverlapIndex(
                    (key, Span(start, end or None, unit), True)
                    for key, start, end, unit in hashes["spans"]
                )
                salt = tensors["salt"].tobytes()
                self._splits.append(_RecordedSplit(usage, salt, set(hashes["subjects"]), spans))
        self._splits.sort(key=lambda split: _RECORDED_SPLITS.index(split.usage))

    def __bool__(self) -> bool:
        return bool(self._splits)

    def find_subject(self, subject: str) -> Usage | None:
        """The split in which the model saw this subject, if it did. train takes precedence."""
        name = normalize_subject(subject)
        for split in self._splits:
            if _hash_text(split.salt, name) in split.subjects:
                return split.usage
        return None

    def find_content(self, contents: Sequence[Content]) -> Usage | None:
        """The split in which the model saw any frame of ``contents``, if it did."""
        for split in self._splits:
            for fingerprint, source in contents:
                if split.spans.find_overlap(_hash_text(split.salt, fingerprint), source):
                    return split.usage
        return None
