"""Forming the embedded cluster's process group through a file.

Ray Train's default is torch's ``TCPStore``, which listens on all interfaces without authentication.
"""

import os
import uuid
from dataclasses import dataclass
from datetime import timedelta

from ray.train.torch import TorchConfig
from torch import distributed as dist

from cm2ray.runtime.cluster import EMBEDDED_DIRECTORY_VARIABLE
from cm2ray.runtime.ray_internals import create_torch_backend


def build_torch_config(use_gpu: bool) -> TorchConfig:
    """The process group's configuration for one call of ``TorchTrainer.fit``."""
    backend = "nccl" if use_gpu else "gloo"
    if directory := os.environ.get(EMBEDDED_DIRECTORY_VARIABLE):
        return _FileStoreConfig(backend, store_path=f"{directory}/store-{uuid.uuid4().hex}")
    return TorchConfig(backend)


@dataclass
class _FileStoreConfig(TorchConfig):
    backend: str = "gloo"
    store_path: str = ""

    @property
    def backend_cls(self) -> type:
        return create_torch_backend(_join_process_group)


def _join_process_group(config: _FileStoreConfig) -> None:
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(config.store_path, world_size)
    timeout = timedelta(seconds=config.timeout_s)
    dist.init_process_group(
        config.backend, store=store, rank=rank, world_size=world_size, timeout=timeout
    )
