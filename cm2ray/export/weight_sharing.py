"""Storing the weights of several graphs once, in one file of ONNX's external data."""

import hashlib
import mmap
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx.external_data_helper import set_external_data

# Shape inference needs the small tensors inside the graph.
_MIN_EXTERNAL_BYTES = 4096


def share_weights(graph_paths: Sequence[Path], data_path: Path) -> None:
    """Move the graphs' large tensors to ``data_path``, where equal ones take the same bytes."""
    offsets: dict[bytes, int] = {}
    with data_path.open("wb") as data_file:
        for path in graph_paths:
            model = onnx.load(path)
            for tensor in model.graph.initializer:
                content = tensor.raw_data
                if len(content) < _MIN_EXTERNAL_BYTES:
                    continue
                digest = hashlib.sha256(content).digest()
                if digest not in offsets:
                    # ONNX Runtime maps aligned tensors into memory.
                    data_file.write(bytes(-data_file.tell() % mmap.PAGESIZE))
                    offsets[digest] = data_file.tell()
                    data_file.write(content)
                set_external_data(tensor, data_path.name, offsets[digest], len(content))
                tensor.ClearField("raw_data")
            path.write_bytes(model.SerializeToString())
            Path(f"{path}.data").unlink(missing_ok=True)
