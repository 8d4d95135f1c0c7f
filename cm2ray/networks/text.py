"""The frozen CLIP text encoder, which turns each label's sentence into a vector."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from cm2ray.errors import UserError
from cm2ray.networks import pretrained_tensors
from cm2ray.networks.clip_config import TowerConfig, read_tower_config
from cm2ray.networks.float32 import use_ieee_float32
from cm2ray.networks.state_dicts import StateDict
from cm2ray.networks.tokenizer import load_tokenizer

_ANCHOR_KEYS = ("ln_final.weight", "text_model.final_layer_norm.weight")
_BATCH_SIZE = 64
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "quick_gelu": lambda values: values * torch.sigmoid(1.702 * values),
    "gelu": F.gelu,
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), partial(F.gelu, approximate="tanh")),
}
_LAYER_NAMES = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "attn.out_proj": "self_attn.out_proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}


class EncodedSentences(NamedTuple):
    """One unit vector for each sentence, and the note on which copy of the weights gave them."""

    vectors: Tensor
    note: str


def _count_layers(state: StateDict, prefix: str) -> int:
    return len({key.removeprefix(prefix).split(".")[0] for key in state if key.startswith(prefix)})


def _convert_openai_keys(clip: StateDict) -> StateDict:
    """The text tower of a CLIP with OpenAI's key names, with those of ``transformers``."""
    depth = _count_layers(clip, "transformer.resblocks.")
    state = {
        "text_model.embeddings.token_embedding.weight": clip["token_embedding.weight"],
        "text_model.embeddings.position_embedding.weight": clip["positional_embedding"],
        "text_projection.weight": clip["text_projection"].T,
    }
    for kind in ("weight", "bias"):
        state[f"text_model.final_layer_norm.{kind}"] = clip[f"ln_final.{kind}"]
        for index in range(depth):
            source = f"transformer.resblocks.{index}"
            target = f"text_model.encoder.layers.{index}"
            for source_name, target_name in _LAYER_NAMES.items():
                state[f"{target}.{target_name}.{kind}"] = clip[f"{source}.{source_name}.{kind}"]
            projections = clip[f"{source}.attn.in_proj_{kind}"].chunk(3)
            for letter, projection in zip("qkv", projections, strict=True):
                state[f"{target}.self_attn.{letter}_proj.{kind}"] = projection
    return state


class _TextTower:
    """CLIP's text transformer on its tensors. Importing ``transformers`` would take seconds."""

    def __init__(self, clip: StateDict, config: TowerConfig) -> None:
        if "text_model.final_layer_norm.weight" not in clip:
            clip = _convert_openai_keys(clip)
        if config.activation not in _ACTIVATIONS:
            raise UserError(f"text.weights: the activation {config.activation} is not supported")
        self._state = {
            key.removeprefix("text_model."): tensor.float()
            for key, tensor in clip.items()
            if key.startswith("text_")
        }
        self._config = config
        self._positions = self._state["embeddings.position_embedding.weight"]
        self.max_tokens = len(self._positions)

    def encode_tokens(self, token_ids: Sequence[list[int]]) -> Tensor:
        """Attention is causal, so the padding after a sentence's last token changes nothing."""
        padded = pad_sequence(list(map(torch.tensor, token_ids)), batch_first=True)
        tokens = self._state["embeddings.token_embedding.weight"][padded]
        tokens = tokens + self._positions[: padded.shape[1]]
        activate = _ACTIVATIONS[self._config.activation]
        for index in range(_count_layers(self._state, "encoder.layers.")):
            layer = f"encoder.layers.{index}"
            tokens = tokens + self._attend(layer, self._normalize(f"{layer}.layer_norm1", tokens))
            hidden = self._project(
                f"{layer}.mlp.fc1", self._normalize(f"{layer}.layer_norm2", tokens)
            )
            tokens = tokens + self._project(f"{layer}.mlp.fc2", activate(hidden))
        last_tokens = tokens[range(len(padded)), [len(ids) - 1 for ids in token_ids]]
        features = self._normalize("final_layer_norm", last_tokens)
        return F.linear(features, self._state["text_projection.weight"])

    def _attend(self, layer: str, tokens: Tensor) -> Tensor:
        head_count = max(tokens.shape[2] // self._config.head_width, 1)
        query, key, value = (
            self._project(f"{layer}.self_attn.{letter}_proj", tokens)
            .unflatten(2, (head_count, -1))
            .transpose(1, 2)
            for letter in "qkv"
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self._project(f"{layer}.self_attn.out_proj", attended.transpose(1, 2).flatten(2))

    def _project(self, name: str, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self._state[f"{name}.weight"], self._state[f"{name}.bias"])

    def _normalize(self, name: str, tokens: Tensor) -> Tensor:
        weight, bias = self._state[f"{name}.weight"], self._state[f"{name}.bias"]
        return F.layer_norm(tokens, tokens.shape[-1:], weight, bias)


@torch.inference_mode()
@use_ieee_float32()
def encode_sentences(sentences: Sequence[str], weights_uri: str) -> EncodedSentences:
    """``tokenizer.json`` is in the weights' directory."""
    network = pretrained_tensors.read_network(weights_uri, _ANCHOR_KEYS)
    try:
        tower = _TextTower(network.tensors, read_tower_config(weights_uri, "text"))
        encodings = load_tokenizer(weights_uri).encode_batch(list(sentences))
        token_ids = [encoding.ids for encoding in encodings]
        _validate_sentences(sentences, token_ids, tower.max_tokens)
        vectors = list(map(tower.encode_tokens, batched(token_ids, _BATCH_SIZE, strict=False)))
    except KeyError as error:
        raise UserError(
            f"text.weights: {weights_uri} is not a CLIP model; it lacks {error}"
        ) from None
    except (RuntimeError, IndexError) as error:
        raise UserError(f"text.weights: {weights_uri} does not fit CLIP: {error}") from None
    return EncodedSentences(F.normalize(torch.cat(vectors), dim=-1), network.note)


def _validate_sentences(
    sentences: Sequence[str], token_ids: Sequence[list[int]], max_tokens: int
) -> None:
    sentence_by_tokens: dict[tuple[int, ...], str] = {}
    for sentence, tokens in zip(sentences, map(tuple, token_ids), strict=True):
        if len(tokens) > max_tokens:
            raise UserError(
                f"{sentence!r} has {len(tokens)} tokens; CLIP reads at most {max_tokens}"
            )
        if tokens in sentence_by_tokens:
            raise UserError(
                "Two classes have the same CLIP tokens: "
                f"{sentence_by_tokens[tokens]!r} and {sentence!r}"
            )
        sentence_by_tokens[tokens] = sentence
