import pytest
import torch
from tokenizers import Tokenizer
from torch.nn import functional as F

from cm2ray.errors import UserError
from cm2ray.networks import hub, pretrained, pretrained_tensors
from cm2ray.networks.settings import TextSettings
from cm2ray.networks.text import encode_sentences


def encode_with_reference_tower(clip, tokens):
    """CLIP's text tower on one sentence, written from its paper with torch's encoder layer."""
    width = clip["ln_final.weight"].shape[0]
    x = clip["token_embedding.weight"][tokens] + clip["positional_embedding"][: len(tokens)]
    names = {"attn.": "self_attn.", "mlp.c_fc": "linear1", "mlp.c_proj": "linear2", "ln_": "norm"}
    for index in range(sum(key.startswith("tr") and key.endswith("ln_1.bias") for key in clip)):
        layer = torch.nn.TransformerEncoderLayer(
            width,
            max(width // 64, 1),
            4 * width,
            0,
            lambda h: h * torch.sigmoid(1.702 * h),
            norm_first=True,
        )
        prefix = f"transformer.resblocks.{index}."
        state = {key.removeprefix(prefix): v for key, v in clip.items() if key.startswith(prefix)}
        for old, new in names.items():
            state = {key.replace(old, new): value for key, value in state.items()}
        layer.load_state_dict(state)
        x = layer(x, torch.nn.Transformer.generate_square_subsequent_mask(len(tokens)))
    last = F.layer_norm(x[-1], (width,), clip["ln_final.weight"], clip["ln_final.bias"])
    return F.normalize(last @ clip["text_projection"], dim=0)


def test_encode_sentences_matches_reference_with_pretrained_clip():
    uri = pretrained.locate_weights("clip")
    sentences = ["A video of a driver eating", "A video of a driver drinking", "a bridge"]
    vectors = encode_sentences(sentences, uri).vectors
    tokenizer = Tokenizer.from_file(
        hub.download_file(pretrained.locate_weights("clip", "tokenizer.json"))
    )
    clip = pretrained_tensors.read_tensors(uri)
    with torch.no_grad():
        expected = [
            encode_with_reference_tower(clip, tokenizer.encode(text).ids) for text in sentences
        ]
    torch.testing.assert_close(vectors, torch.stack(expected), atol=1e-5, rtol=0)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.1


def test_encode_sentences_rejects_long_and_duplicate_sentences(tiny_clip):
    uri = pretrained.locate_weights(str(tiny_clip))
    with pytest.raises(UserError, match="CLIP reads at most 77"):
        encode_sentences(["a" * 80], uri)
    with pytest.raises(UserError, match="same CLIP tokens"):
        encode_sentences(["wave", "wave"], uri)


def test_build_sentence_uses_description_or_label():
    text = TextSettings(descriptions={"c7": "drinking from a bottle"})
    assert text.build_sentence("opening_door") == "A video of a driver opening door"
    assert text.build_sentence("c7") == "A video of a driver drinking from a bottle"
