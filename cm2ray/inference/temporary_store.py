"""A sensor's clips, kept on disk until their side modalities have been read."""

from pathlib import Path

import numpy as np

from cm2ray import storage
from cm2ray.signals.recordings import Source
from cm2ray.signals.stored_clip import StoredClip


class TemporaryClipStore:
    """Each file is read in one pass, so a recording's clips may not fit in memory."""

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)
        self._file_count = 0
        self._view_paths: dict[Source, list[Path]] = {}
        self._feature_files: dict[int, dict[str, tuple[Path, tuple[int, ...]]]] = {}

    def write_views(self, source: Source, views: list[StoredClip]) -> None:
        self._view_paths[source] = [self._write_file(view.to_bytes()) for view in views]

    def read_views(self, source: Source, count: int | None = None) -> list[StoredClip]:
        paths = self._view_paths[source][:count]
        return [StoredClip.from_bytes(path.read_bytes()) for path in paths]

    def write_features(self, indices: list[int], side: str, features: np.ndarray) -> None:
        path = self._write_file(features.astype(np.float32).tobytes())
        for index in indices:
            self._feature_files.setdefault(index, {})[side] = path, features.shape

    def read_features(self, index: int) -> dict[str, np.ndarray]:
        files = self._feature_files.get(index, {})
        return {
            side: np.fromfile(path, np.float32).reshape(shape)
            for side, (path, shape) in files.items()
        }

    def _write_file(self, content: bytes) -> Path:
        self._file_count += 1
        path = self._directory / str(self._file_count)
        storage.write_bytes(str(path), content)
        return path
