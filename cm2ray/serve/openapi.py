"""The parts of the OpenAPI document that depend on the model."""

from collections.abc import Mapping
from typing import Any

from cm2ray.serve.forms import FormFields

_Schema = dict[str, Any]

_NUMBER = {"type": "number"}
_STRING = {"type": "string"}
_NUMBERS_BY_NAME = {"type": "object", "additionalProperties": _NUMBER}
_ERRORS = {
    "400": "The multipart body is empty, truncated or malformed.",
    "413": "The request is too large, or a file lasts too long.",
    "422": "A field is wrong, or a file is empty, truncated or unreadable.",
    "503": "The server is overloaded. The header Retry-After gives a delay in seconds.",
}


def _describe_object(**properties: Mapping[str, Any]) -> _Schema:
    return {"type": "object", "properties": properties}


def _describe_array(items: Mapping[str, Any]) -> _Schema:
    return {"type": "array", "items": items}


def _describe_response(description: str, schema: _Schema) -> _Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


PREDICTION_SCHEMA = _describe_object(
    label=_STRING,
    probabilities=_NUMBERS_BY_NAME,
    heads={"type": "object", "additionalProperties": _NUMBERS_BY_NAME},
    labels=_describe_array(_STRING),
    values=_NUMBERS_BY_NAME,
    notes=_describe_array(_STRING),
)
EVENTS_SCHEMA = _describe_object(
    events=_describe_array(
        _describe_object(start=_NUMBER, end=_NUMBER, label=_STRING, confidence=_NUMBER)
    )
)


def describe_operation(fields: FormFields, result_schema: _Schema) -> _Schema:
    """The request body and the responses of an endpoint that takes uploads."""
    properties: _Schema = {name: {"type": "string", "format": "binary"} for name in fields.files}
    for name in fields.options:
        properties[name] = _STRING if name.endswith("_speaker") else _NUMBER
    form_schema = {"type": "object", "properties": properties, "additionalProperties": False}
    responses = {"200": _describe_response("The result.", result_schema)}
    for status, description in _ERRORS.items():
        responses[status] = _describe_response(description, _describe_object(detail=_STRING))
    request_body = {"required": True, "content": {"multipart/form-data": {"schema": form_schema}}}
    return {"requestBody": request_body, "responses": responses}
