"""From the readers' arrays to tensors on the training device."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cm2ray.signals.readers import JpegReader
from cm2ray.signals.settings import ClipFormat
from cm2ray.training.engine import Batch

Arrays = Mapping[str, np.ndarray]


def prefetch_batches(
    batches: Iterator[Arrays], device: torch.device, jpeg_formats: Mapping[str, ClipFormat]
) -> Iterator[Batch]:
    """``jpeg_formats`` has the format of each column that arrives as JPEG."""

    def load_batch(arrays: Arrays) -> Batch:
        batch = {}
        for name, array in arrays.items():
            if name in jpeg_formats:
                batch[name] = _decode_on_device(array, jpeg_formats[name], device)
            else:
                batch[name] = _copy_to_device(array, device)
        return batch

    loaded_batches = map(load_batch, batches)
    # On a CPU, a second thread would only contend with the step for its cores and for the GIL.
    return loaded_batches if device.type == "cpu" else load_in_background(loaded_batches, device)


def load_in_background(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Load the next batch in a thread, on a separate stream, while the current one is in use."""
    device_module = torch.get_device_module(device)
    loading_stream = device_module.Stream()

    def load_next_batch() -> tuple[Batch | None, Any]:
        with device_module.stream(loading_stream):
            return next(batches, None), loading_stream.record_event()

    with ThreadPoolExecutor(1, initializer=device_module.set_device, initargs=(device,)) as pool:
        batch, ready_event = pool.submit(load_next_batch).result()
        while batch is not None:
            next_batch = pool.submit(load_next_batch)
            device_module.current_stream().wait_event(ready_event)
            for tensor in batch.values():
                if tensor.is_cuda:
                    # Otherwise a later batch could reuse the memory while the step still reads it.
                    tensor.record_stream(device_module.current_stream())
            yield batch
            batch, ready_event = next_batch.result()


def _copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """``array`` may be a read-only view of shared memory, so it is copied once on the host."""
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    staged = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


def _decode_on_device(rows: np.ndarray, clip_format: ClipFormat, device: torch.device) -> Tensor:
    from cm2ray.training.decoding import augment_clips, decode_clips

    shape = len(rows), clip_format.frames, clip_format.size, clip_format.size, 3
    frames = torch.zeros(shape, dtype=torch.uint8, device=device)
    present_indices = [index for index, row in enumerate(rows) if row]
    if present_indices:
        views, files = zip(*map(JpegReader.parse_row, rows[present_indices]), strict=True)
        decoded = decode_clips(files, device)
        augmented = augment_clips(
            decoded, _copy_to_device(np.array(views, np.float32), device), clip_format.size
        )
        frames[_copy_to_device(np.array(present_indices), device)] = augmented
    return frames
