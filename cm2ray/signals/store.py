"""The clip store: each clip's samples, small and compressed, with one file for each phase.

A training sample then costs one read. Files are named by the clip's content and the signal alone,
so runs with other labels or splits use the same files.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cm2ray.errors import CorruptFileError
from cm2ray.signals.checksums import read_checked, write_checked
from cm2ray.signals.recordings import ClipRef, Recording
from cm2ray.signals.signal import AnyStoredClip, Jitter, Signal
from cm2ray.signals.spans import Span, UnreadableClipError


def get_view_uri(directory: str, ref: ClipRef, view_index: int) -> str:
    """The file of one view of a clip, in a directory of per-clip files."""
    return f"{directory}/{ref.key[:2]}/{ref.key}.{view_index}"


@dataclass(frozen=True)
class ClipStore[C: AnyStoredClip = Any]:
    root: str
    signal: Signal[C]

    @cached_property
    def directory(self) -> str:
        return f"{self.root}/{self.signal.store_key}"

    def read_clip(self, ref: ClipRef, phase: int = 0) -> C:
        uri = get_view_uri(self.directory, ref, phase)
        try:
            return self.signal.parse_clip(read_checked(uri, has_known_length=True))
        except ValueError, TypeError:
            raise CorruptFileError(uri) from None

    def store_clips(
        self, recording: Recording, refs: Mapping[Span, ClipRef]
    ) -> Iterator[tuple[ClipRef, C | UnreadableClipError]]:
        """Store those of a recording's clips that are missing or corrupt, and yield every clip."""
        missing_spans = set()
        phase_count = self.signal.phase_count
        for span, ref in refs.items():
            try:
                stored_phases = [self.read_clip(ref, phase) for phase in range(phase_count)]
            except CorruptFileError:
                missing_spans.add(span)
            else:
                yield ref, stored_phases[0]
        if not missing_spans:
            return
        for span, phases in self.signal.read_clips(recording, missing_spans, Jitter()):
            if isinstance(phases, UnreadableClipError):
                yield refs[span], phases
                continue
            for phase, clip in enumerate(phases):
                write_checked(get_view_uri(self.directory, refs[span], phase), clip.to_bytes())
            yield refs[span], phases[0]
