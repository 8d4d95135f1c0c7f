"""Reading the annotations of one tier as its file states them."""

from collections.abc import Sequence

from cm2ray import storage
from cm2ray.data.annotations.formats import parse_tiers
from cm2ray.data.annotations.locations import split_tier
from cm2ray.data.annotations.tiers import StatedAnnotations, select_tier
from cm2ray.data.labels import find_clean_spellings, normalize_text
from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError

MAX_FILE_BYTES = 64 * 2**20
MAX_ANNOTATIONS = 200_000


def read_content(uri: str) -> bytes:
    try:
        metadata = storage.get_metadata(uri)
        if metadata is None:
            raise UserError("there is no such file")
        if metadata.size > MAX_FILE_BYTES:
            raise UserError(
                f"it is larger than the limit for annotations, {MAX_FILE_BYTES // 2**20} MB"
            )
        return storage.read_bytes(uri)
    except PermissionError as error:
        raise UserError(error.strerror or str(error)) from None


def read_stated_annotations(
    location: str, default_tier: str, recording_names: Sequence[str], frame_rate: float | None
) -> StatedAnnotations:
    """A ``#TIER`` in ``location`` precedes ``default_tier``, which a one-tier file may lack."""
    uri, row_tier = split_tier(location)
    tiers = parse_tiers(uri, read_content(uri), frame_rate)
    if not tiers:
        return StatedAnnotations([])
    tier = select_tier(tiers, row_tier or (default_tier if len(tiers) > 1 else ""), recording_names)
    annotations, tier_warnings = tier.read()
    if len(annotations) > MAX_ANNOTATIONS:
        raise UserError(f"it has more than the limit of {MAX_ANNOTATIONS:,} annotations")
    warnings = list(tier_warnings)
    is_other_tier = default_tier and tier.name and not tier.has_name(default_tier)
    if is_other_tier and annotations and not row_tier:
        warnings.append(f"it has no tier {default_tier!r}, so its only one, {tier.name!r}, is read")
    annotations = sorted(_normalize_annotations(annotations))
    if unlabelled := [annotation for annotation in annotations if not annotation.label]:
        if len(unlabelled) == len(annotations):
            raise UserError(f"none of its {len(annotations)} annotation(s) has a label")
        warnings.append(
            f"{len(unlabelled)} annotation(s) have no label and are omitted, such as the one at "
            f"{unlabelled[0].start:.10g} s"
        )
    return StatedAnnotations([item for item in annotations if item.label], warnings)


def _normalize_annotations(annotations: list[Annotation]) -> list[Annotation]:
    """Rounding keeps a start plus a duration from overlapping the next start."""
    labels = [normalize_text(annotation.label).strip() for annotation in annotations]
    spellings = find_clean_spellings(labels)
    return [
        Annotation(round(start, 6), round(end, 6), spellings.get(label, label))
        for (start, end, _), label in zip(annotations, labels, strict=True)
    ]
