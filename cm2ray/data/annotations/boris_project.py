"""BORIS's project files. Each observation is a tier."""

from functools import partial
from typing import Any

from pydantic import Field

from cm2ray.data.annotations.boris_events import BorisEvent, convert_to_media_time, pair_events
from cm2ray.data.annotations.json_validation import JsonModel, validate_json
from cm2ray.data.annotations.tiers import StatedAnnotations, Tier
from cm2ray.errors import UserError

_EVENT_FIELDS = ("seconds", "subject", "behavior")


class _Behavior(JsonModel):
    code: str
    type: str


class _Event(JsonModel):
    seconds: float
    subject: str
    behavior: str


class _Observation(JsonModel):
    type: str = "MEDIA"
    events: list[list[Any]]
    time_offset: float = Field(0, alias="time offset")
    files_by_player: dict[str, list[str]] | list[Any] = Field([], alias="file")

    @property
    def media_files(self) -> list[str]:
        """The first player's files. A live observation has none."""
        return self.files_by_player.get("1", []) if isinstance(self.files_by_player, dict) else []


class _Project(JsonModel):
    behaviors_conf: dict[str, _Behavior]
    observations: dict[str, _Observation]


def parse_boris_project(document: object) -> list[Tier]:
    project = validate_json(_Project, document, "the BORIS project")
    if not project.observations:
        raise UserError("the BORIS project has no observations")
    return [
        Tier((name,), partial(_read_observation, project, observation), observation.media_files[:1])
        for name, observation in project.observations.items()
    ]


def _read_observation(project: _Project, observation: _Observation) -> StatedAnnotations:
    if observation.type == "IMAGES":
        raise UserError("the observation is of images; only media and live ones are supported")
    types = {behavior.code: behavior.type for behavior in project.behaviors_conf.values()}
    events = []
    for number, values in enumerate(observation.events, start=1):
        fields = dict(zip(_EVENT_FIELDS, values, strict=False))
        event = validate_json(_Event, fields, f"event {number}")
        if event.behavior not in types:
            raise UserError(f"the behavior {event.behavior!r} is not in the project's ethogram")
        is_state = "state" in types[event.behavior].casefold()
        events.append(
            BorisEvent(
                event.seconds, event.subject, event.behavior, "state" if is_state else "point"
            )
        )
    annotations = pair_events(events)
    return convert_to_media_time(annotations, observation.time_offset, observation.media_files)
