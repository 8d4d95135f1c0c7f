"""Turns a stage's metrics into points, and sends each point once."""

import time
from collections.abc import Iterable, Mapping, Sequence

from cm2ray.tracking.interface import Point, TrackerRun

Row = Mapping[str, float]
_POSITION_KEYS = ("epoch", "step")


class CurveBuffer:
    """The points of one run of a tracker that wait to be sent. ``prefix`` names a stage."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._seen_positions: set[tuple[str, int]] = set()

    def add_epochs(self, prefix: str, rows: Iterable[Row]) -> None:
        for row in rows:
            self._add_point(prefix, "epoch", int(row["epoch"]), row)

    def add_steps(self, prefix: str, rows: Iterable[Row]) -> None:
        for row in rows:
            self._add_point(prefix, "global_step", int(row["step"]), row)

    def pop_points(self) -> list[Point]:
        points = self._points
        self._points = []
        return points

    def _add_point(self, prefix: str, axis_name: str, position: int, row: Row) -> None:
        axis = prefix + axis_name
        if (axis, position) in self._seen_positions:
            return
        self._seen_positions.add((axis, position))
        values = {prefix + key: value for key, value in row.items() if key not in _POSITION_KEYS}
        self._points.append(Point(axis, position, values, time.time()))


def log_new_points(run: TrackerRun, points: Sequence[Point]) -> None:
    """Skip the points that an earlier command has sent."""
    run.log_points(
        [point for point in points if point.position > run.get_last_position(point.axis)]
    )
