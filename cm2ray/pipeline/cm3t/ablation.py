"""``cm2ray ablate`` for CM3T: Tables 1 to 3 of its supplement, beside head-only and full tuning."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cm2ray.config import Settings, Tree
from cm2ray.errors import UserError
from cm2ray.evaluation.ablation import AblationRun
from cm2ray.evaluation.scores import get_subset_name
from cm2ray.pipeline.cm3t.adaptation import Adaptation
from cm2ray.pipeline.cm3t.adaptation_inputs import AdaptationInputs
from cm2ray.pipeline.cm3t.datasets import get_usable_mask, read_task
from cm2ray.pipeline.cm3t.model_plan import CM3TPlan
from cm2ray.pipeline.cm3t.preparing import prepare_run
from cm2ray.pipeline.cm3t.training import AdaptationStep
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.steps.ablation import AblationStudy, AblationVariant, list_seed_contexts
from cm2ray.pipeline.steps.model import ModelStep

TUNING_TABLE = "What trains"
STAGE_TABLE = "Where cross-attention is"
CARRY_TABLE = "Carried cross-attention"
ADAPTER_TABLE = "Which adapters"

_TABLES = {
    "tuning": TUNING_TABLE,
    "stages": STAGE_TABLE,
    "carry": CARRY_TABLE,
    "adapters": ADAPTER_TABLE,
}
_ADAPTER_VARIANTS: dict[str, Tree] = {
    "scaled parallel adapters": {"adapters": {"heads": 1, "sites": "mlp", "scale": 0.1}},
    "multi-head adapters": {},
    "with a fixed scale": {"adapters": {"scale": 0.1}},
    "with GELU and tanh": {"adapters": {"activation": "gelu"}, "prefix": {"activation": "tanh"}},
}


class _Variant(NamedTuple):
    table: str
    name: str
    changes: Tree
    sides: Sequence[str] = ()


def prepare_ablation(settings: Settings) -> tuple[list[Context], str]:
    if settings.base and not settings.carry:
        raise UserError(
            "base: CM3T's ablation trains all plug-ins anew. It takes a base only with carry=true"
        )
    if settings.backbone.tuning != "adapters":
        raise UserError("backbone.tuning must be adapters; ablate tries the others itself")
    contexts = prepare_run(settings)
    split = _choose_split(contexts)
    if not _select_variants(settings, contexts[0].dataset.manifest.modalities[1:]):
        raise UserError("ablate.tables: stages needs a side modality, and carry needs carry=true")
    if not settings.carry and len(contexts[0].dataset.refs) > 1:
        message = "To compare carried cross-attention too, add base=MODEL carry=true."
        contexts[0].workspace.console.print(message)
    return contexts, split


def plan_ablation(context: Context, split: str) -> AblationStudy:
    inputs = AdaptationInputs(context)
    variants = []
    for seed_context in list_seed_contexts(inputs.context):
        for table, name, changes, sides in _select_variants(
            context.settings, list(inputs.side_steps)
        ):
            variant_context = seed_context.apply_overrides({"carry": False} | changes)
            side_steps = [inputs.side_steps[side] for side in sides]
            adaptation = Adaptation(AdaptationStep(variant_context, inputs, side_steps, name))
            run = AblationRun(table, get_subset_name([inputs.video, *sides]), name, {})
            variants.append(AblationVariant(run, adaptation.plan_split_scoring(split)))
    return AblationStudy(ModelStep(CM3TPlan(inputs)), variants)


def _choose_split(contexts: Sequence[Context]) -> str:
    for split in ("test", "val"):
        if all(_has_targets(context, split) for context in contexts):
            return split
    raise UserError("ablate needs clips with targets in test or in val")


def _has_targets(context: Context, split: str) -> bool:
    _, targets = read_task(context.dataset, context.settings, None)
    return bool((get_usable_mask(context.dataset, split) & targets.labelled).any())


def _select_variants(settings: Settings, sides: Sequence[str]) -> list[_Variant]:
    tables = {_TABLES[name] for name in settings.ablate.tables}
    return [variant for variant in _list_variants(settings, sides) if variant.table in tables]


def _list_variants(settings: Settings, sides: Sequence[str]) -> Iterator[_Variant]:
    yield _Variant(TUNING_TABLE, "the head alone", {"backbone": {"tuning": "head"}})
    yield _Variant(TUNING_TABLE, "the whole backbone", {"backbone": {"tuning": "full"}})
    yield _Variant(TUNING_TABLE, "plug-ins", {})
    if sides:
        yield _Variant(TUNING_TABLE, "plug-ins and cross-attention", {}, sides)
        yield _Variant(STAGE_TABLE, "all stages", {}, sides)
    for side in sides:
        stages = settings.get_side_settings(side).stages
        if len(stages) < 2:
            continue
        for stage in stages:
            other_stages = [other for other in stages if other != stage]
            changes = {"sides": {side: {"stages": other_stages}}}
            yield _Variant(STAGE_TABLE, f"no {side} in stage {stage}", changes, sides)
    if settings.carry:
        yield _Variant(CARRY_TABLE, "trained in full", {}, sides)
        yield _Variant(CARRY_TABLE, "carried, with small adapters", {"carry": True}, sides)
    for name, adapter_changes in _ADAPTER_VARIANTS.items():
        yield _Variant(ADAPTER_TABLE, name, adapter_changes)
