"""Annotations as an ELAN 3.0 document with one tier."""

from collections.abc import Sequence
from datetime import UTC, datetime
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from cm2ray.data.timing import Annotation

_TIER = "cm2ray"
_LINGUISTIC_TYPE = "default-lt"
_SCHEMA_LOCATION = "{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation"


def encode_elan(annotations: Sequence[Annotation]) -> bytes:
    """``annotations`` are sorted and do not overlap, and no label has control characters."""
    document = Element(
        "ANNOTATION_DOCUMENT",
        {_SCHEMA_LOCATION: "http://www.mpi.nl/tools/elan/EAFv3.0.xsd"},
        AUTHOR="",
        DATE=datetime.now(UTC).isoformat(timespec="seconds"),
        FORMAT="3.0",
        VERSION="3.0",
    )
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(len(annotations))
    time_order = SubElement(document, "TIME_ORDER")
    tier = SubElement(document, "TIER", LINGUISTIC_TYPE_REF=_LINGUISTIC_TYPE, TIER_ID=_TIER)
    for number, (start, end, label) in enumerate(annotations, start=1):
        element = SubElement(
            SubElement(tier, "ANNOTATION"),
            "ALIGNABLE_ANNOTATION",
            ANNOTATION_ID=f"a{number}",
            TIME_SLOT_REF1=_add_time_slot(time_order, start),
            TIME_SLOT_REF2=_add_time_slot(time_order, end),
        )
        SubElement(element, "ANNOTATION_VALUE").text = label
    SubElement(
        document,
        "LINGUISTIC_TYPE",
        GRAPHIC_REFERENCES="false",
        LINGUISTIC_TYPE_ID=_LINGUISTIC_TYPE,
        TIME_ALIGNABLE="true",
    )
    ElementTree.indent(document)
    return ElementTree.tostring(document, "UTF-8", xml_declaration=True)


def _add_time_slot(time_order: Element, seconds: float) -> str:
    """Returns the slot's ID."""
    slot_id = f"ts{len(time_order) + 1}"
    SubElement(time_order, "TIME_SLOT", TIME_SLOT_ID=slot_id, TIME_VALUE=str(round(seconds * 1000)))
    return slot_id
