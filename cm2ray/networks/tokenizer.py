"""The tokenizer of CLIP's text encoder. This module imports no torch."""

from tokenizers import Tokenizer

from cm2ray.errors import UserError
from cm2ray.networks import pretrained


def load_tokenizer(weights_uri: str) -> Tokenizer:
    """``tokenizer.json`` from the weights' directory, without truncation or padding."""
    uri = pretrained.get_sibling(weights_uri, "tokenizer.json")
    if not pretrained.exists(uri):
        raise UserError(f"text.weights: {uri} is missing")
    with pretrained.open_file(uri) as path:
        tokenizer = Tokenizer.from_file(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
