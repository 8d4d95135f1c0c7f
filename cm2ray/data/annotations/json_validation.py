"""Validating the structure of an annotation tool's JSON."""

from pydantic import BaseModel, ConfigDict, ValidationError

from cm2ray.errors import UserError


class JsonModel(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


def validate_json[Model: JsonModel](model: type[Model], value: object, subject: str) -> Model:
    """``subject`` names ``value`` in the error message."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        path = ".".join(map(str, first_error["loc"])) or "its content"
        raise UserError(f"{subject} is invalid at {path}: {first_error['msg']}") from None
