"""The step that verifies a base's weight files and copies them into the cache."""

from dataclasses import dataclass

from cm2ray.model.weight_files import copy_weights
from cm2ray.pipeline.base import Base
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import ComputeStep, StepResult, StepResults


class BaseCopyResult(StepResult):
    files: list[str]


@dataclass(frozen=True, eq=False)
class BaseCopyStep(ComputeStep[BaseCopyResult]):
    kind = "base"
    version = 1
    result_type = BaseCopyResult

    context: Context
    base: Base

    @property
    def title(self) -> str:
        return self.context.format_title("check and copy the base")

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {"model": self.base.fingerprint}

    def compute_result(self, results: StepResults) -> BaseCopyResult:
        files = self.base.metadata.files
        copy_weights(files, self.base.uri, self.context.workspace.weights_directory)
        return BaseCopyResult(files=sorted(file.name for file in files))
