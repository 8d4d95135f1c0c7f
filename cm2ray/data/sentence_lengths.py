"""Checking each label's sentence against the text encoder's token limit, without torch."""

from collections.abc import Iterable, Iterator

from cm2ray.data.manifest import Problem
from cm2ray.data.rows import Clip
from cm2ray.networks import pretrained
from cm2ray.networks.settings import TextSettings
from cm2ray.networks.tokenizer import load_tokenizer

_MAX_TOKENS = 77
_SPECIAL_TOKEN_COUNT = 2
_SHOWN_CHARACTERS = 60


def find_overlong_labels(clips: Iterable[Clip], text: TextSettings) -> Iterator[Problem]:
    """Only the classes of train are encoded. The tokenizer is loaded only for a long sentence."""
    first_rows: dict[str, int] = {}
    for clip in clips:
        if clip.label and clip.split == "train":
            first_rows.setdefault(clip.label, clip.row)
    long_labels = [label for label in first_rows if _may_exceed_limit(text.build_sentence(label))]
    if not long_labels:
        return
    try:
        tokenizer = load_tokenizer(pretrained.locate_weights(text.weights))
    except Exception as error:
        # tokenizers raises Exception itself.
        message = (
            f"{len(long_labels)} long label(s) could not be checked against the token limit: the "
            f"tokenizer of text.weights={text.weights} did not load ({type(error).__name__})"
        )
        yield Problem(None, message, stops_training=False)
        return
    for label in long_labels:
        token_count = len(tokenizer.encode(text.build_sentence(label)))
        if token_count > _MAX_TOKENS:
            yield Problem(
                first_rows[label],
                f"the sentence for the label that starts with {label[:_SHOWN_CHARACTERS]!r} has "
                f"{token_count} tokens; CLIP reads at most {_MAX_TOKENS}. Shorten the label, or "
                "give it a text.descriptions entry and name that recipe with --recipe",
            )


def _may_exceed_limit(sentence: str) -> bool:
    """Each token holds at least one byte."""
    return len(sentence.lower().encode()) + _SPECIAL_TOKEN_COUNT > _MAX_TOKENS
