"""Weights & Biases. A run and its trials share a group."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import wandb

from cm2ray.tracking.interface import DEFAULT_PROJECT, EndState, Point, RunInfo

# 255 is the exit code that W&B's own client reports after a KeyboardInterrupt.
_EXIT_CODE_BY_STATE = {"finished": 0, "stopped": 255, "failed": 1}
_MAX_TAG_LENGTH = 64
_TIMEOUT_SECONDS = 15


class WandbRun:
    def __init__(self, run: wandb.Run) -> None:
        self._run = run
        self._earlier_summary = dict(run.summary) if run.resumed else {}
        self._defined_metrics: set[str] = set()

    def get_last_position(self, axis: str) -> float:
        return self._earlier_summary.get(axis, 0)

    def log_settings(self, settings: Mapping[str, object]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)

    def set_properties(self, properties: Mapping[str, object]) -> None:
        self._run.summary.update(dict(properties))

    def log_points(self, points: Sequence[Point]) -> None:
        for point in points:
            for name in point.values.keys() - self._defined_metrics:
                self._run.define_metric(name, step_metric=point.axis)
                self._defined_metrics.add(name)
            self._run.log({**point.values, point.axis: point.position})

    def log_results(self, results: Mapping[str, float]) -> None:
        self._run.summary.update(dict(results))

    def log_file(self, name: str, content: bytes) -> None:
        path = Path(self._run.dir, name)
        path.write_bytes(content)
        self._run.save(path, base_path=self._run.dir, policy="now")
        if path.suffix == ".html":
            self._run.log({path.stem: wandb.Html(path, inject=False)})

    def finish(self, state: EndState) -> None:
        self._run.finish(_EXIT_CODE_BY_STATE[state])


class WandbTracker:
    def open_run(self, info: RunInfo) -> WandbRun:
        tags = [f"{key}={value}" if value else key for key, value in info.tags.items()]
        # The console, the command line and the Git remote can contain secrets. The driver's
        # system metrics would not describe the workers.
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            silent=True,
            x_disable_meta=True,
            x_disable_stats=True,
            init_timeout=_TIMEOUT_SECONDS,
            finish_timeout=_TIMEOUT_SECONDS,
            finish_timeout_raises=True,
        )
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
            id=info.id,
            name=info.name,
            tags=[tag[:_MAX_TAG_LENGTH] for tag in tags],
            group=(info.parent or info).name,
            job_type="trial" if info.parent else "run",
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        return WandbRun(run)

    def is_transient(self, error: Exception) -> bool:
        return isinstance(error, wandb.errors.CommError)
