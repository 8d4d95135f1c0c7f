"""Reading the tensors of pretrained weights that ``pretrained`` has located."""

from collections.abc import Collection

from cm2ray.errors import UserError
from cm2ray.networks.checkpoint_files import read_checkpoint_file
from cm2ray.networks.network_selection import Network, select_network
from cm2ray.networks.pretrained import list_weight_files, open_file
from cm2ray.networks.state_dicts import StateDict


def read_tensors(uri: str) -> StateDict:
    """Every tensor of a checkpoint, by its dotted path through the checkpoint's dictionaries."""
    tensors: StateDict = {}
    for file_uri in list_weight_files(uri):
        with open_file(file_uri) as path:
            tensors |= read_checkpoint_file(path, file_uri)
    return tensors


def read_network(uri: str, anchor_keys: Collection[str]) -> Network:
    """The checkpoint's network that has ``anchor_keys``, whatever its prefix."""
    tensors = read_tensors(uri)
    try:
        return select_network(tensors, anchor_keys)
    except UserError as error:
        raise UserError(f"{uri}: {error}") from None
