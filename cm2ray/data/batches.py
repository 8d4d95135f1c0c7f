"""The batch plan: which clips each worker gets at each position of a stage.

A stage is one numbered sequence of *groups*. Each epoch has its training groups, then its
validation groups. A group is the set of clips that are each other's contrastive negatives. Each
worker gets a *shard* of it, and one or more groups make an optimizer step. The sequence follows
from the seed alone, so training can enter it at any position and with any number of workers.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cm2ray.signals.readers import CachingClipReader, ClipReader, JpegReader, Reader
from cm2ray.signals.recordings import ClipRef
from cm2ray.signals.settings import ClipFormat

PADDING = -1


@lru_cache(maxsize=4)
def _shuffle_epoch(plan: BatchPlan, epoch: int) -> np.ndarray:
    rng = np.random.default_rng([plan.seed, epoch])
    if plan.balance is None:
        return rng.permutation(plan.num_train)
    is_labelled = plan.balance >= 0
    classes = rng.permutation(np.unique(plan.balance[is_labelled]))
    labelled_slots = np.arange(is_labelled.sum())
    drawn_indices = [np.flatnonzero(~is_labelled)]
    for class_position, class_index in enumerate(classes):
        members = rng.permutation(np.flatnonzero(plan.balance == class_index))
        draw_count = len(_get_chunk(labelled_slots, class_position, len(classes)))
        drawn_indices.append(np.resize(members, draw_count))
    return rng.permutation(np.concatenate(drawn_indices))


def _get_chunk(items: np.ndarray, index: int, chunk_count: int) -> np.ndarray:
    return items[index * len(items) // chunk_count : (index + 1) * len(items) // chunk_count]


@dataclass(frozen=True, eq=False)
class BatchPlan:
    """Clips are numbered with the training clips first, then the validation clips.

    ``balance`` holds the class of each training clip. With it, an epoch draws every class equally
    often. Clips of class -1 are still drawn once.
    """

    num_train: int
    num_val: int
    batch_size: int
    group_size: int
    epochs: int
    seed: int
    balance: np.ndarray | None = None

    @property
    def groups_per_step(self) -> int:
        return math.ceil(min(self.batch_size, self.num_train) / self.group_size)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.num_train / self.batch_size)

    @property
    def num_train_groups(self) -> int:
        return self.steps_per_epoch * self.groups_per_step

    @property
    def num_val_groups(self) -> int:
        return math.ceil(self.num_val / self.group_size)

    @property
    def groups_per_epoch(self) -> int:
        return self.num_train_groups + self.num_val_groups

    @property
    def num_groups(self) -> int:
        return self.epochs * self.groups_per_epoch

    def get_position(self, step: int) -> int:
        """The position in the sequence after ``step`` optimizer steps."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        return epoch * self.groups_per_epoch + step_in_epoch * self.groups_per_step

    def get_group(self, position: int) -> np.ndarray:
        """An epoch's clips are divided evenly, so none is dropped and no group is tiny."""
        epoch, index = divmod(position, self.groups_per_epoch)
        if index < self.num_train_groups:
            return _get_chunk(_shuffle_epoch(self, epoch), index, self.num_train_groups)
        val_indices = np.arange(self.num_train, self.num_train + self.num_val)
        return _get_chunk(val_indices, index - self.num_train_groups, self.num_val_groups)

    def get_shard_size(self, worker_count: int) -> int:
        max_group_size = math.ceil(self.num_train / self.num_train_groups)
        if self.num_val:
            max_group_size = max(max_group_size, math.ceil(self.num_val / self.num_val_groups))
        return math.ceil(max_group_size / worker_count)

    def get_shard(self, position: int, rank: int, worker_count: int) -> np.ndarray:
        """One worker's clips of a group, extended with ``PADDING`` to a fixed length."""
        indices = self.get_group(position)[rank::worker_count]
        padding_count = self.get_shard_size(worker_count) - len(indices)
        return np.pad(indices, (0, padding_count), constant_values=PADDING)


class Column(NamedTuple):
    """One input of a stage: its reader, and for each clip the reference or ``None``."""

    reader: Reader
    refs: Sequence[ClipRef | None]


@dataclass(frozen=True)
class BatchSource:
    """Loads groups. Each column comes with ``<name>_present``, which is false for a row of zeros.

    ``values`` are small arrays with a row for each clip, such as ``target``.
    """

    plan: BatchPlan
    columns: Mapping[str, Column]
    values: Mapping[str, np.ndarray]

    @property
    def row_bytes(self) -> int:
        return sum(column.reader.row_bytes for column in self.columns.values())

    def defer_jpeg_decoding(self) -> tuple[BatchSource, dict[str, ClipFormat]]:
        """This source with its 8-bit frames as JPEG, and the format of each such column."""
        columns = dict(self.columns)
        formats = {}
        for name, (reader, refs) in self.columns.items():
            if isinstance(reader, ClipReader) and reader.jpeg_format:
                columns[name] = Column(JpegReader(reader.store, reader.augmentation), refs)
                formats[name] = reader.jpeg_format
        return replace(self, columns=columns), formats

    def iterate_batches(
        self, start: int, rank: int, worker_count: int
    ) -> Iterator[dict[str, np.ndarray]]:
        """This worker's shard of each group from the position ``start``, read in this process."""
        columns = dict(self.columns)
        for name, (reader, refs) in self.columns.items():
            if type(reader) is ClipReader and reader.has_fixed_phases:
                columns[name] = Column(CachingClipReader(reader.store, reader.augmentation), refs)
        source = replace(self, columns=columns)
        for position in range(start, self.plan.num_groups):
            yield source.load_batch([position], rank, worker_count)

    def load_batch(
        self, positions: Iterable[int], rank: int, worker_count: int, map_rows: Callable = map
    ) -> dict[str, np.ndarray]:
        """This worker's shards for ``positions``, concatenated.

        A thread pool's ``map`` as ``map_rows`` hides the latency of remote storage.
        """
        positions = list(positions)
        indices = np.concatenate([self.plan.get_shard(p, rank, worker_count) for p in positions])
        draw_indices = self._get_draw_indices(positions, rank, worker_count)
        batch = {name: values[indices] for name, values in self.values.items()}
        for name, (reader, _) in self.columns.items():
            batch[name] = np.zeros((len(indices), *reader.shape), reader.dtype)
            if reader.dtype == object:
                batch[name].fill(b"")
            batch[f"{name}_present"] = np.zeros(len(indices), bool)

        def load_row(row: int) -> None:
            for name, (reader, refs) in self.columns.items():
                ref = refs[indices[row]]
                if ref is None:
                    continue
                if indices[row] < self.plan.num_train:
                    values = reader.read_random_view(ref, self.plan.seed, int(draw_indices[row]))
                else:
                    values = reader.read_view(ref)
                if values.size:
                    batch[name][row, ...] = values
                    batch[f"{name}_present"][row] = True

        list(map_rows(load_row, np.flatnonzero(indices != PADDING)))
        return batch

    def _get_draw_indices(self, positions: list[int], rank: int, worker_count: int) -> np.ndarray:
        """For each row, the number that selects its augmentation."""
        shard_size = self.plan.get_shard_size(worker_count)
        row_positions = np.repeat(positions, shard_size)
        if self.plan.balance is None:
            return row_positions // self.plan.groups_per_epoch
        # A clip can occur several times in an epoch, and is augmented differently each time.
        indices_in_group = np.tile(np.arange(shard_size) * worker_count + rank, len(positions))
        return row_positions * self.plan.group_size + indices_in_group
