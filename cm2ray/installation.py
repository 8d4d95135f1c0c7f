"""Which distribution is installed: cm2ray, or cm2ray-edge, which only runs exported models."""

from importlib.util import find_spec

from cm2ray.errors import UserError

# The extra of cm2ray-edge that provides each optional module.
_EXTRA_BY_MODULE = {
    "boto3": "s3",
    "botocore": "s3",
    "imagecodecs": "tiff",
    "matplotlib": "plots",
    "pyarrow": "parquet",
    "tifffile": "tiff",
}


def is_edge() -> bool:
    return find_spec("cm2ray.pipeline") is None


def require_full_package(subject: str, advice: str = "") -> None:
    if is_edge():
        raise UserError(
            f"{subject} needs the package cm2ray, and this is cm2ray-edge. {advice}".strip()
        )


def describe_missing_module(error: ModuleNotFoundError) -> str:
    """What a user of cm2ray-edge must install."""
    module = (error.name or "").partition(".")[0]
    if extra := _EXTRA_BY_MODULE.get(module):
        return f"This needs {module}. Install cm2ray-edge with its extra `{extra}`"
    return "This needs the package cm2ray. cm2ray-edge only runs exported models"
