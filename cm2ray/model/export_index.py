"""What ``export.json`` holds for cm2ray itself: the model's metadata and the graphs' files."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from cm2ray.model.weight_files import WeightFile

EXPORT_FILE = "export.json"
EXPORT_VERSION = 2


class GraphFile(WeightFile):
    name: str = Field(pattern=r"^[\w%.~@-]+\.onnx(\.data)?$")


class SensorGraphs(BaseModel):
    """``file`` scores a clip. ``frame_files`` are the two methods of a ``FrameBranch``.

    ``data_files`` hold the weights that several graphs use.
    """

    file: str
    frame_files: list[str] = []
    data_files: list[str] = []
    precision: Literal["float32", "int8"] = "float32"


class ExportIndex(BaseModel):
    """``model`` is the content of ``model.json``. The other keys are for users' own programs."""

    export_version: int
    sensors: dict[str, SensorGraphs]
    graph_files: list[GraphFile]
    model: dict[str, Any]
