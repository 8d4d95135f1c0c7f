"""ELAN's annotation format (EAF), versions 2 and 3."""

from functools import partial
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from cm2ray.data.annotations.tiers import StatedAnnotations, Tier
from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError

# The start and end in milliseconds, by annotation ID.
type _Ranges = dict[str, tuple[float, float]]


class _TreeBuilderWithoutDoctype(ElementTree.TreeBuilder):
    """Entities are declared in a DOCTYPE, which ELAN never writes."""

    def doctype(self, name: str, public_id: str | None, system_id: str | None) -> None:
        raise UserError("it has a DOCTYPE, which no ELAN file has; save it again in ELAN")


def parse_elan(text: str) -> list[Tier]:
    parser = ElementTree.XMLParser(target=_TreeBuilderWithoutDoctype())
    try:
        document = ElementTree.fromstring(text, parser)
    except ElementTree.ParseError as error:
        raise UserError(f"it is not valid XML ({error})") from None
    if document.tag != "ANNOTATION_DOCUMENT":
        raise UserError(f"it is XML with the root {document.tag!r}, and not an ELAN file")
    for header in document.findall("HEADER"):
        if (unit := header.get("TIME_UNITS", "milliseconds")) != "milliseconds":
            raise UserError(f"its TIME_UNITS is {unit!r}; only milliseconds are supported")
    return [
        Tier(
            (tier.get("TIER_ID", ""),),
            partial(_read_tier, document, tier),
            is_empty=tier.find("ANNOTATION") is None,
        )
        for tier in document.findall("TIER")
    ]


def _parse_milliseconds(element: Element, attribute: str) -> int:
    value = element.get(attribute, "0")
    if not value.removeprefix("-").isdecimal() or len(value) > 15:
        raise UserError(f"its {attribute} {value[:40]!r} is not a number of milliseconds")
    return int(value)


def _read_tier(document: Element, tier: Element) -> StatedAnnotations:
    slot_times: dict[str, float] = {
        slot.get("TIME_SLOT_ID", ""): _parse_milliseconds(slot, "TIME_VALUE")
        for slot in document.findall("TIME_ORDER/TIME_SLOT[@TIME_VALUE]")
    }
    ranges: _Ranges = {}
    for ancestor in _list_ancestors(document, tier):
        ranges |= _locate_aligned_annotations(ancestor, slot_times)
        ranges |= _locate_referring_annotations(ancestor, ranges)
    # ELAN's time 0 is at TIME_ORIGIN in the first media file.
    media = document.find("HEADER/MEDIA_DESCRIPTOR")
    origin = 0 if media is None else _parse_milliseconds(media, "TIME_ORIGIN")
    annotations = []
    for element in tier.findall("ANNOTATION/*"):
        identifier = element.get("ANNOTATION_ID", "")
        if identifier not in ranges:
            raise UserError(f"the annotation {identifier!r} is not aligned to any time")
        start, end = ranges[identifier]
        if end < start:
            raise UserError(f"the annotation {identifier!r} ends before its start at {start:g} ms")
        label = element.findtext("ANNOTATION_VALUE", "")
        annotations.append(Annotation((start + origin) / 1000, (end + origin) / 1000, label))
    warnings = []
    if origin:
        warnings.append(f"its media's TIME_ORIGIN, {origin / 1000:g} s, is added to each time")
    return StatedAnnotations(annotations, warnings)


def _list_ancestors(document: Element, tier: Element) -> list[Element]:
    """From the top-level tier down to ``tier``. Removing each visited tier ends a cycle."""
    unvisited = {other.get("TIER_ID", ""): other for other in document.findall("TIER")}
    ancestors = [tier]
    while (parent := unvisited.pop(ancestors[-1].get("PARENT_REF", ""), None)) is not None:
        ancestors.append(parent)
    return ancestors[::-1]


def _locate_aligned_annotations(tier: Element, slot_times: dict[str, float]) -> _Ranges:
    """Adds the tier's unaligned slots to ``slot_times``, evenly spaced as ELAN displays them."""
    slots_by_id = {
        element.get("ANNOTATION_ID", ""): (
            element.get("TIME_SLOT_REF1", ""),
            element.get("TIME_SLOT_REF2", ""),
        )
        for element in tier.findall("ANNOTATION/ALIGNABLE_ANNOTATION")
    }
    next_slots = dict(slots_by_id.values())
    for first_slot in [slot for slot in next_slots if slot in slot_times]:
        chain = [first_slot, next_slots.pop(first_slot)]
        while chain[-1] not in slot_times and chain[-1] in next_slots:
            chain.append(next_slots.pop(chain[-1]))
        if chain[-1] in slot_times:
            step = (slot_times[chain[-1]] - slot_times[first_slot]) / (len(chain) - 1)
            for index, slot in enumerate(chain):
                slot_times.setdefault(slot, slot_times[first_slot] + index * step)
    return {
        identifier: (slot_times[start], slot_times[end])
        for identifier, (start, end) in slots_by_id.items()
        if start in slot_times and end in slot_times
    }


def _locate_referring_annotations(tier: Element, parent_ranges: _Ranges) -> _Ranges:
    """The annotations that refer to one parent take equal parts of its range."""
    children_by_parent: dict[str, list[Element]] = {}
    for element in tier.findall("ANNOTATION/REF_ANNOTATION"):
        children_by_parent.setdefault(element.get("ANNOTATION_REF", ""), []).append(element)
    ranges = {}
    for parent in children_by_parent.keys() & parent_ranges.keys():
        children = children_by_parent[parent]
        start, end = parent_ranges[parent]
        step = (end - start) / len(children)
        for index, identifier in enumerate(_order_siblings(children)):
            ranges[identifier] = start + index * step, start + (index + 1) * step
    return ranges


def _order_siblings(siblings: list[Element]) -> list[str]:
    """Their IDs, in the order of the PREVIOUS_ANNOTATION links."""
    next_ids = {
        sibling.get("PREVIOUS_ANNOTATION", ""): sibling.get("ANNOTATION_ID", "")
        for sibling in siblings
    }
    identifiers = []
    identifier = ""
    while identifier in next_ids:
        identifier = next_ids.pop(identifier)
        identifiers.append(identifier)
    return identifiers
