"""The step that compares an ablation's variants."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cm2ray.evaluation.ablation import AblationRun, tabulate_ablation
from cm2ray.evaluation.scores import SubsetScores
from cm2ray.evaluation.tasks import MAIN_METRICS, compute_metrics
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import ComputeStep, StepResult, StepResults
from cm2ray.pipeline.steps.model import ModelStep
from cm2ray.pipeline.steps.scoring import ScoringStep

_SEED_LIMIT = 2**32


class AblationVariant(NamedTuple):
    run: AblationRun
    scoring_step: ScoringStep


class AblationStudy(NamedTuple):
    """One split of the manifest: the recipe's own model with the first seed, and all variants."""

    model_step: ModelStep
    variants: Sequence[AblationVariant]


def list_seed_contexts(context: Context) -> list[Context]:
    """A context for each of the ablation's seeds. The first has the recipe's own seed."""
    first_seed = context.settings.seed
    return [
        context.apply_overrides({"seed": seed % _SEED_LIMIT}).extend_title_prefix(f"seed {seed}")
        for seed in range(first_seed, first_seed + context.settings.ablate.seeds)
    ]


class AblationResult(StepResult):
    """``tables`` is the content of ``ablation.json``."""

    tables: dict[str, Any]


@dataclass(frozen=True, eq=False)
class AblationStep(ComputeStep[AblationResult]):
    kind = "ablation"
    version = 2
    result_type = AblationResult
    title = "compare the variants"

    studies: Sequence[AblationStudy]
    split: str

    def get_cache_key_inputs(self) -> dict[str, object]:
        # The models' keys cover the targets.
        return {"studies": self.studies, "split": self.split}

    def compute_result(self, results: StepResults) -> AblationResult:
        measured_runs = []
        for model_step, variants in self.studies:
            plan = model_step.plan
            clips = plan.context.dataset.clips
            is_in_split = plan.context.dataset.get_split_mask(self.split)
            for run, step in variants:
                sensor_scores = step.load_full_scores(results, clips)
                scores = SubsetScores.from_sensors({run.sensor: sensor_scores})
                metrics = compute_metrics(plan.task, scores, plan.targets, clips, is_in_split, ())
                columns = {**run.extra_columns, **step.branch.get_ablation_columns(results)}
                measured_runs.append((run._replace(extra_columns=columns), metrics[run.sensor]))
        metric_names = MAIN_METRICS[plan.task.kind]
        return AblationResult(tables=tabulate_ablation(measured_runs, self.split, metric_names))
