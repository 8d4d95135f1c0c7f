"""The samples of a time series in blocks, between a file's format and the clips."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cm2ray.signals.series import Channel

# The number of values in a block of a binary file.
BLOCK_VALUES = 2**17


class SampleBlock(NamedTuple):
    """``timestamps`` is float64 ``(samples,)``, and ``values`` float32 ``(samples, channels)``."""

    timestamps: np.ndarray
    values: np.ndarray


class SampleStream(NamedTuple):
    """``blocks`` has ordered timestamps from 0, which count samples unless ``is_timed``.

    ``first_interval`` estimates the step between timestamps. ``warnings`` grows as blocks are read.
    """

    channels: tuple[Channel, ...]
    blocks: Iterator[SampleBlock]
    is_timed: bool
    first_interval: float
    warnings: list[str]

    @classmethod
    def from_sample_rate(
        cls,
        channels: tuple[Channel, ...],
        value_blocks: Iterator[np.ndarray],
        sample_rate: float | None,
        warnings: list[str],
    ) -> SampleStream:
        def generate_blocks() -> Iterator[SampleBlock]:
            sample_count = 0
            for values in value_blocks:
                indices = np.arange(sample_count, sample_count + len(values))
                sample_count += len(values)
                yield SampleBlock(indices / (sample_rate or 1), values)

        return cls(channels, generate_blocks(), bool(sample_rate), 1 / (sample_rate or 1), warnings)


def concatenate_blocks(first: SampleBlock, second: SampleBlock) -> SampleBlock:
    if not len(first.timestamps):
        return second
    timestamps = np.concatenate([first.timestamps, second.timestamps])
    return SampleBlock(timestamps, np.concatenate([first.values, second.values]))


def select_samples(block: SampleBlock, selection: slice | np.ndarray) -> SampleBlock:
    return SampleBlock(block.timestamps[selection], block.values[selection])


def create_empty_block(channel_count: int = 0) -> SampleBlock:
    return SampleBlock(np.zeros(0), np.zeros((0, channel_count), np.float32))


def convert_values(values: np.ndarray) -> np.ndarray:
    """A float32 copy, with NaN for infinity and for what float32 cannot hold."""
    with np.errstate(over="ignore"):
        converted = np.array(values, np.float32, order="C")
    converted[np.isinf(converted)] = np.nan
    return converted


def add_warning(warnings: list[str], warning: str) -> None:
    if warning not in warnings:
        warnings.append(warning)
