"""CM3T as a ``Method``: one stage, which trains plug-ins on a frozen Video Swin."""

from cm2ray.evaluation.scores import get_subset_name
from cm2ray.pipeline.cm3t.ablation import plan_ablation, prepare_ablation
from cm2ray.pipeline.cm3t.adaptation import Adaptation
from cm2ray.pipeline.cm3t.adaptation_inputs import AdaptationInputs
from cm2ray.pipeline.cm3t.model_plan import CM3TPlan
from cm2ray.pipeline.cm3t.preparing import prepare_run
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.method import Method
from cm2ray.pipeline.search_stage import SearchScope, SearchStage
from cm2ray.pipeline.step import TrainingStep


def plan_model(context: Context) -> CM3TPlan:
    return CM3TPlan(AdaptationInputs(context))


def list_search_stages(context: Context) -> list[SearchStage]:
    modalities = context.dataset.manifest.modalities
    has_adapters = context.settings.backbone.tuning == "adapters" and not context.extended_model
    scope = SearchScope(has_adapters=has_adapters, has_ratio_per_stage=True)
    return [SearchStage(get_subset_name(modalities), modalities[0], scope, _plan_training_steps)]


def _plan_training_steps(context: Context) -> list[TrainingStep]:
    return [Adaptation.from_inputs(AdaptationInputs(context)).training_step]


CM3T = Method(prepare_run, plan_model, prepare_ablation, plan_ablation, list_search_stages)
