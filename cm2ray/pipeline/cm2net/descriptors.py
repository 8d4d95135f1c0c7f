"""The step that summarizes a student's unlabelled clips, so that similar ones can be found."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cm2ray.model.weight_files import WeightFile
from cm2ray.pipeline.clip_descriptors import ComputeDescriptors
from cm2ray.pipeline.cm2net.inputs import NewSensorInputs
from cm2ray.pipeline.dataset import join_keys
from cm2ray.pipeline.step import ComputeStep, Step, StepResult, StepResults
from cm2ray.runtime.interface import MapOptions
from cm2ray.signals.recordings import ClipRef


class DescriptorResult(StepResult):
    file: WeightFile


@dataclass(frozen=True, eq=False)
class DescriptorStep(ComputeStep[DescriptorResult]):
    kind = "descriptors"
    version = 1
    result_type = DescriptorResult

    inputs: NewSensorInputs
    refs: Sequence[ClipRef]

    @property
    def title(self) -> str:
        return self.inputs.context.format_title(f"summarize the movement in {self.inputs.sensor}")

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {"profile": self.inputs.profile_step, "clips": join_keys(self.refs)}

    def get_data_dependencies(self) -> list[Step]:
        return [self.inputs.context.store_steps[self.inputs.sensor]]

    def compute_result(self, results: StepResults) -> DescriptorResult:
        context = self.inputs.context
        function = ComputeDescriptors(self.inputs.get_clip_reader(results).store)
        options = MapOptions(self.title, len(self.refs), "decoding")
        descriptors: dict[ClipRef, np.ndarray] = {}
        for batch in context.runtime.map_batches(function, self.refs, options):
            descriptors |= batch
        tensor = torch.from_numpy(np.stack([descriptors[ref] for ref in self.refs]))
        return DescriptorResult(file=context.weights.save_tensor("descriptors", tensor))

    def load_descriptors(self, results: StepResults, refs: Sequence[ClipRef | None]) -> np.ndarray:
        """A row for each of ``refs``, which must be among the step's."""
        rows: dict[ClipRef | None, int] = {ref: row for row, ref in enumerate(self.refs)}
        descriptors = self.inputs.context.weights.load_tensor(results[self].file).numpy()
        return descriptors[[rows[ref] for ref in refs]]
