"""Loading a ``transformers`` model from any checkpoint, with no tensor left at random."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cm2ray.errors import UserError, prefix_user_errors, truncate_lines
from cm2ray.networks import pretrained, pretrained_tensors
from cm2ray.networks.network_selection import select_network

# The first keys are those of the input layers. A decoder has the names of many later ones too.
_ANCHOR_KEY_COUNT = 3
# The hidden states do not depend on these, and checkpoints of task models often lack them.
_UNUSED_KEYS = re.compile(r"pooler\..*|masked_spec_embed")
_INDEX = re.compile(r"\.\d+\.")


@contextmanager
def _silence_load_report() -> Iterator[None]:
    """The report would announce that missing tensors were initialized."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def load_from_config_files(loader: Any, weights_uri: str) -> Any:
    """The configuration, tokenizer or feature extractor that is saved beside the weights."""
    with pretrained.open_config_directory(weights_uri) as directory:
        try:
            return loader.from_pretrained(directory, trust_remote_code=False)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{weights_uri} is not in the directory of a transformers model: {reason}"
            ) from None


def build_model(config: Any) -> Any:
    """The model without a task head. Of Whisper, that is the encoder."""
    from transformers import AutoModel
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    if config.model_type == "whisper":
        return WhisperEncoder(config)
    return AutoModel.from_config(config, trust_remote_code=False)


def load_model(weights_uri: str) -> tuple[Any, str]:
    """The model, and the note on which copy of its weights was taken."""
    from transformers import AutoConfig

    config = load_from_config_files(AutoConfig, weights_uri)
    with torch.device("meta"):
        template = build_model(config)
    return load_checkpoint(template, pretrained_tensors.read_tensors(weights_uri), weights_uri)


def load_checkpoint(
    template: Any, tensors: Mapping[str, Tensor], weights_uri: str, is_backbone: bool = False
) -> tuple[Any, str]:
    """A model like ``template``. The checkpoint may lack the modules that ``template`` lacks.

    The checkpoint of a backbone must not have more layers than ``template``.
    """
    config = template.config
    required_keys = template.state_dict().keys()
    with prefix_user_errors(weights_uri):
        network = select_network(tensors, list(required_keys)[:_ANCHOR_KEY_COUNT])
    # Unlike load_state_dict, from_pretrained knows the key names of earlier releases.
    with _silence_load_report():
        model, report = type(template).from_pretrained(
            None,
            config=config,
            state_dict=network.tensors,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    errors = [
        f"{key} has shape {list(shape)}, not {list(expected_shape)}"
        for key, shape, expected_shape in report["mismatched_keys"]
    ]
    state = model.state_dict()
    for key in report["missing_keys"]:
        if key not in required_keys or _UNUSED_KEYS.fullmatch(key):
            state[key].zero_()
        else:
            errors.append(f"missing: {key}")
    if is_backbone:
        extra_keys = _select_extra_layer_keys(report["unexpected_keys"], required_keys)
        errors += [f"unexpected: {key}" for key in extra_keys]
    if errors:
        raise UserError(
            f"{weights_uri} does not fit the {config.model_type} model of its config.json:\n"
            + truncate_lines(sorted(errors))
        )
    return model, network.note


def _select_extra_layer_keys(keys: Iterable[str], model_keys: Collection[str]) -> list[str]:
    """The keys that differ from one of the model's only in an index, unlike a task head's."""
    patterns = {_INDEX.sub(".", key) for key in model_keys}
    return [key for key in keys if _INDEX.sub(".", key) in patterns]
