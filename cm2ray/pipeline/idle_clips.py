"""Which of a run's clips have no signal, from what the store steps recorded."""

from collections.abc import Sequence

from cm2ray.data.rows import Clip
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import StepResults
from cm2ray.signals.liveness import find_signal_error, fit_idle_states
from cm2ray.signals.recordings import ClipRef
from cm2ray.signals.signal import IdleState


def get_normal_idle_states(context: Context, sensor: str, results: StepResults) -> list[IdleState]:
    """The idle states in which ``sensor`` still counts as present."""
    base_model = context.extended_model
    if base_model and sensor in base_model.signals:
        return base_model.idle_states.get(sensor, [])
    states = results[context.store_steps[sensor]].idle_states
    refs = context.dataset.refs[sensor]
    clips = context.dataset.select_clips(sensor, "train")
    return fit_idle_states((clip.label, states.get(refs[clip.row].key)) for clip in clips)


def find_dead_clips(context: Context, sensor: str, results: StepResults) -> dict[str, str]:
    """By clip key, why ``sensor`` counts as missing."""
    states = results[context.store_steps[sensor]].idle_states
    if not states:
        return {}
    normal_states = get_normal_idle_states(context, sensor, results)
    errors = {key: find_signal_error(state, normal_states) for key, state in states.items()}
    return {key: str(error) for key, error in errors.items() if error}


def get_live_refs(
    context: Context, sensor: str, clips: Sequence[Clip], results: StepResults
) -> list[ClipRef | None]:
    """Each clip's reference, or ``None`` where ``sensor`` is missing or has no signal."""
    dead_clips = find_dead_clips(context, sensor, results)
    refs = context.dataset.get_refs(clips, sensor)
    return [ref if ref and ref.key not in dead_clips else None for ref in refs]
