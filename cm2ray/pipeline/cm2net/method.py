"""CM²-Net as a ``Method``: one stage for each new sensor, prompted by the earlier sensors."""

from functools import partial

from cm2ray.pipeline.cm2net.ablation import plan_ablation, prepare_ablation
from cm2ray.pipeline.cm2net.model_plan import CM2NetPlan
from cm2ray.pipeline.cm2net.new_sensor import NewSensor, plan_sensor_stores, plan_sensors
from cm2ray.pipeline.cm2net.preparing import prepare_run
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.method import Method
from cm2ray.pipeline.search_stage import SearchScope, SearchStage
from cm2ray.pipeline.step import TrainingStep


def plan_model(context: Context) -> CM2NetPlan:
    context = plan_sensor_stores(context)
    plan = CM2NetPlan(context, plan_sensors(context))
    if not context.dataset.held_out_rows:
        for note in plan.list_unlabelled_notes():
            context.workspace.console.print(context.title_prefix + note)
    return plan


def list_search_stages(context: Context) -> list[SearchStage]:
    dataset = context.dataset
    stages = []
    for sensor in dataset.new_sensors:
        settings = context.settings.get_sensor_settings(sensor)
        scope = SearchScope(
            sensor=sensor,
            earlier=dataset.sensors[: dataset.sensors.index(sensor)],
            is_first=sensor == dataset.new_sensors[0],
            has_adapters=settings.encoder.tuning == "adapters",
            has_ratio_per_stage=isinstance(settings.adapters.ratio, tuple),
        )
        stages.append(SearchStage(sensor, sensor, scope, partial(_plan_training_steps, sensor)))
    return stages


def _plan_training_steps(last_sensor: str, context: Context) -> list[TrainingStep]:
    context = plan_sensor_stores(context)
    sensors = plan_sensors(context, context.dataset.sensors.index(last_sensor) + 1)
    return [sensor.training_step for sensor in sensors if isinstance(sensor, NewSensor)]


CM2NET = Method(prepare_run, plan_model, prepare_ablation, plan_ablation, list_search_stages)
