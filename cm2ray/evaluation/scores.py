"""Raw scores by subset of modalities, and their late fusion.

Scores are arrays of ``(clips, outputs)``, with a row of NaN where a clip has none.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product

import numpy as np

from cm2ray.errors import UserError

Scores = Mapping[str, np.ndarray]
SideSubset = tuple[str, ...]

# The score of a class that was added without clips of the sensor. No cosine is lower.
UNSEEN_SCORE = -1.0

_ALL_ROWS = slice(None)
_VALUES_PER_SLICE = 2**20
_MAX_SENSORS_FOR_ALL_SUBSETS = 8
_MAX_SIDES_FOR_ALL_SUBSETS = 3


def list_subsets(sensors: Sequence[str]) -> list[tuple[str, ...]]:
    """Every combination of ``sensors``. Past 8 sensors, each one alone and each prefix."""
    sizes = range(1, len(sensors) + 1)
    if len(sensors) <= _MAX_SENSORS_FOR_ALL_SUBSETS:
        return [subset for size in sizes for subset in combinations(sensors, size)]
    return [(name,) for name in sensors] + [tuple(sensors[:size]) for size in sizes[1:]]


def list_side_subsets(sides: Sequence[str]) -> list[SideSubset]:
    """Each subset costs a forward pass. Past three sides: none, each alone, and all."""
    sizes: Sequence[int] = range(len(sides) + 1)
    if len(sides) > _MAX_SIDES_FOR_ALL_SUBSETS:
        sizes = (0, 1, len(sides))
    return [subset for size in sizes for subset in combinations(sides, size)]


def get_subset_name(subset: Iterable[str]) -> str:
    return "+".join(subset)


def has_scores(scores: np.ndarray) -> np.ndarray:
    return ~np.isnan(scores[:, 0])


def require_finite(scores: np.ndarray, source: str) -> np.ndarray:
    """Return a network's ``scores``. A NaN among them would pass for a missing sensor."""
    if not np.isfinite(scores).all():
        raise UserError(
            f"The scores of {source} hold NaN or infinity. Either an input has extreme values or "
            "the weights have diverged"
        )
    return scores


def split_rows(row_count: int, output_count: int) -> list[slice]:
    """Slices of the rows, small enough that a float64 copy of one takes 8 MB."""
    step = max(_VALUES_PER_SLICE // output_count, 1)
    return [slice(start, start + step) for start in range(0, row_count, step)]


def _neutralize_unseen_classes(stacked: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Beside a sensor that knows a class, one that does not gives the class its highest score."""
    is_unseen = stacked == UNSEEN_SCORE
    if not is_unseen.any():
        return stacked
    is_known = (~is_unseen & ~is_missing[:, :, None]).any(0)
    return np.where(is_unseen & is_known, stacked.max(2, keepdims=True), stacked)


def fuse_scores(scores: Iterable[np.ndarray], rows: slice | np.ndarray = _ALL_ROWS) -> np.ndarray:
    """For ``rows``, each clip's mean over those of ``scores`` that it has, or NaN without any."""
    members = list(scores)
    clip_count, output_count = members[0].shape
    indices = np.arange(clip_count)[rows]
    fused = np.empty((len(indices), output_count))
    for batch in split_rows(len(indices), output_count):
        stacked = np.stack([member[indices[batch]] for member in members])
        is_missing = np.isnan(stacked[:, :, 0])
        stacked = _neutralize_unseen_classes(stacked, is_missing)
        stacked[is_missing] = 0
        counts = (~is_missing).sum(0)
        fused[batch] = stacked.sum(0) / np.where(counts, counts, np.nan)[:, None]
    return fused


class SubsetScores(Mapping[str, np.ndarray]):
    """The fused scores of each subset of modalities, by its name. They are computed on access.

    ``branch_scores`` has each sensor's scores with each subset of its side modalities. Sensors are
    in learning order, and the subset with all sides is last.
    """

    def __init__(self, branch_scores: Mapping[str, Mapping[SideSubset, np.ndarray]]) -> None:
        self.sensors = list(branch_scores)
        self._members: dict[str, list[np.ndarray]] = {}
        for sensors in list_subsets(self.sensors):
            for side_subsets in product(*(branch_scores[sensor] for sensor in sensors)):
                sides = [side for subset in side_subsets for side in subset]
                pairs = zip(sensors, side_subsets, strict=True)
                members = [branch_scores[sensor][subset] for sensor, subset in pairs]
                self._members[get_subset_name([*sensors, *sides])] = members

    @classmethod
    def from_sensors(cls, sensor_scores: Scores) -> SubsetScores:
        """For sensors without side modalities."""
        return cls({name: {(): scores} for name, scores in sensor_scores.items()})

    @property
    def output_count(self) -> int:
        first_members = next(iter(self._members.values()))
        return first_members[0].shape[1]

    @property
    def combined(self) -> np.ndarray:
        """The scores from all the modalities that each clip has."""
        return self[next(reversed(self._members))]

    def iterate_combined_rows(self) -> Iterator[np.ndarray]:
        """The rows of ``combined``, without a copy of all of them."""
        name = next(reversed(self._members))
        for rows in split_rows(*self._members[name][0].shape):
            yield from self.fuse_rows(name, rows)

    def fuse_rows(self, name: str, rows: slice | np.ndarray) -> np.ndarray:
        """``self[name][rows]``, without fusing the other rows."""
        return fuse_scores(self._members[name], rows)

    def get_scored_mask(self, name: str) -> np.ndarray:
        """Which clips have any sensor of the subset."""
        return np.logical_or.reduce(list(map(has_scores, self._members[name])))

    def get_complete_mask(self, name: str) -> np.ndarray:
        """Which clips have every sensor of the subset."""
        return np.logical_and.reduce(list(map(has_scores, self._members[name])))

    def __getitem__(self, name: str) -> np.ndarray:
        return fuse_scores(self._members[name])

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)
