"""Saving and loading tensors in a directory of weight files."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

from cm2ray.model.weight_files import WeightFile, open_verified, write_file


class WeightStore:
    """Each file is read once, so sensors with the same backbone also use the same memory."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._state_dicts: dict[WeightFile, dict[str, Tensor]] = {}

    def save_state_dict(self, kind: str, tensors: Mapping[str, Tensor]) -> WeightFile:
        # Safetensors rejects tensors that use the same memory, as those of a checkpoint can.
        copies = {
            name: tensor.detach().clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
        return write_file(self.directory, kind, safetensors.torch.save(copies))

    def load_state_dict(self, file: WeightFile) -> dict[str, Tensor]:
        if file not in self._state_dicts:
            with open_verified(self.directory, file) as path:
                self._state_dicts[file] = safetensors.torch.load_file(path)
        return self._state_dicts[file]

    def save_tensor(self, kind: str, tensor: Tensor) -> WeightFile:
        return self.save_state_dict(kind, {"tensor": tensor})

    def load_tensor(self, file: WeightFile) -> Tensor:
        return self.load_state_dict(file)["tensor"]
