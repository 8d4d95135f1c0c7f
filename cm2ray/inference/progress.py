"""The state of each clip and modality while many clips are scored."""

from collections.abc import Callable, Sequence

import numpy as np

from cm2ray.data.rows import Clip
from cm2ray.errors import UserError
from cm2ray.signals.liveness import NoSignalError

ProgressCallback = Callable[[int, int, str], None]


def ignore_progress(done_count: int, total_count: int, note: str) -> None:
    """The callback of a caller that shows no progress."""


def format_warning(modality: str, warning: str) -> str:
    return f"{modality}: {warning}."


class ScoringProgress:
    """The dictionaries are keyed by modality, and then by the clip's index.

    ``errors`` says why a clip could not be read. ``no_signal`` has the clips of a covered, dead or
    frozen sensor. ``warnings`` are about the recordings. ``is_used`` marks the clips in which
    the modality counts.
    """

    def __init__(
        self,
        clips: Sequence[Clip],
        modalities: Sequence[str],
        on_progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.modalities = modalities
        self.errors: dict[str, dict[int, str]] = {name: {} for name in modalities}
        self.no_signal: dict[str, dict[int, NoSignalError]] = {name: {} for name in modalities}
        self.warnings: dict[str, dict[int, str]] = {name: {} for name in modalities}
        self.is_used = {name: np.zeros(len(clips), bool) for name in modalities}
        self.total_count = sum(name in clip.sources for clip in clips for name in modalities)
        self._done_count = 0
        self._on_progress = on_progress

    def record_success(self, indices: Sequence[int], modality: str, is_used: bool = True) -> None:
        """``is_used`` is false for a modality that holds nothing, such as an empty transcript."""
        self.is_used[modality][list(indices)] = is_used
        self._advance(len(indices))

    def record_error(self, indices: Sequence[int], modality: str, error: UserError) -> None:
        if isinstance(error, NoSignalError):
            # A traceback would keep the clip's frames in memory.
            self.no_signal[modality] |= dict.fromkeys(indices, error.with_traceback(None))
        else:
            self.errors[modality] |= dict.fromkeys(indices, str(error))
        self._advance(len(indices))

    def record_warning(self, indices: Sequence[int], modality: str, warning: str) -> None:
        self.warnings[modality] |= dict.fromkeys(indices, warning)

    def show_note(self, note: str) -> None:
        """Show work that does not finish a clip."""
        self._on_progress(self._done_count, self.total_count, note)

    def get_used_modalities(self, index: int) -> list[str]:
        return [name for name, is_used in self.is_used.items() if is_used[index]]

    def get_notes(self, index: int) -> list[str]:
        """One clip's warnings, and which of its modalities had no signal."""
        warnings = [
            format_warning(name, warnings_by_index[index])
            for name, warnings_by_index in self.warnings.items()
            if index in warnings_by_index
        ]
        return warnings + [
            errors[index].format_note(name)
            for name, errors in self.no_signal.items()
            if index in errors
        ]

    def _advance(self, count: int) -> None:
        self._done_count += count
        self.show_note("")
