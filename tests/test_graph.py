"""The job graph's order, caching and pooling, with toy steps."""

from dataclasses import dataclass, field

import pytest

from cm2ray.config import load_settings
from cm2ray.pipeline.graph import Graph, list_steps
from cm2ray.pipeline.step import ComputeStep, Step, StepResult, TrainingResult, TrainingStep
from cm2ray.pipeline.workspace import Workspace
from cm2ray.records import write_record


class CountResult(StepResult):
    count: int
    has_error: bool

    @property
    def is_reusable(self):
        return not self.has_error


@dataclass(eq=False)
class CountStep(ComputeStep[CountResult]):
    """Adds 1 to the counts of ``operands``, which are not declared as dependencies."""

    kind = "count"
    version = 1
    result_type = CountResult

    name: str
    events: list
    inputs: list[Step] = field(default_factory=list)
    data_dependencies: list[Step] = field(default_factory=list)
    operands: list[Step] = field(default_factory=list)
    has_error: bool = False

    @property
    def title(self):
        return self.name

    def get_cache_key_inputs(self):
        return {"name": self.name, "inputs": self.inputs}

    def get_data_dependencies(self):
        return self.data_dependencies

    def compute_result(self, results):
        self.events.append(self.name)
        count = 1 + sum(results[step].count for step in self.operands)
        return CountResult(count=count, has_error=self.has_error)


@dataclass(eq=False)
class ToyTrainingStep(TrainingStep[TrainingResult]):
    kind = "stage"
    version = 1
    result_type = TrainingResult

    name: str
    inputs: list[Step] = field(default_factory=list)

    @property
    def title(self):
        return self.name

    def get_cache_key_inputs(self):
        return {"name": self.name, "inputs": self.inputs}

    def build_spec(self, results):
        return None


@dataclass
class RecordingRuntime:
    """Appends the titles of each pool of training jobs to ``events``."""

    events: list

    def start(self):
        return "Runtime started"

    def prepare_workers(self):
        """There are no workers."""

    def release_workers(self):
        """There are no workers."""

    def run_training_jobs(self, jobs, on_restart, on_report):
        self.events.append([job.title for job in jobs])
        for job in jobs:
            write_record(job.record_uri, {"history": [], "best": {}, "measure": ""})


@pytest.fixture
def events():
    return []


def run_graph(directory, events, targets):
    """Run ``targets`` in a new graph, which shares only the cache with earlier ones."""
    workspace = Workspace(load_settings("demo", {"output": directory}))
    with workspace.open():
        return Graph(workspace, RecordingRuntime(events)).run_steps(targets)


def test_steps_run_once_and_after_their_dependencies(tmp_path, events):
    first = CountStep("first", events)
    same_as_first = CountStep("first", events)
    left = CountStep("left", events, inputs=[first], operands=[first])
    right = CountStep("right", events, data_dependencies=[same_as_first], operands=[first])
    last = CountStep("last", events, inputs=[left, right], operands=[first, left, right])
    results = run_graph(tmp_path, events, [last])
    assert events == ["first", "left", "right", "last"]
    assert [step.title for step in list_steps([last])] == events
    assert results[last].count == 6


def test_step_marked_runs_first_precedes_the_other_ready_steps(tmp_path, events):
    ordinary = CountStep("ordinary", events)
    prioritized = CountStep("prioritized", events)
    prioritized.runs_first = True
    run_graph(tmp_path, events, [ordinary, prioritized])
    assert events == ["prioritized", "ordinary"]


def test_key_depends_on_inputs_but_not_on_data_dependencies(events):
    dependency = CountStep("dependency", events)
    key = CountStep("step", events).key
    assert CountStep("step", events, inputs=[dependency]).key != key
    assert CountStep("step", events, data_dependencies=[dependency]).key == key


def test_cached_result_is_reused_without_starting_the_runtime(tmp_path, events, capsys):
    step = CountStep("step", events)
    expected = run_graph(tmp_path, events, [step])[step]
    assert "Runtime started" in capsys.readouterr().out
    assert run_graph(tmp_path, events, [step])[step] == expected
    assert "Runtime started" not in capsys.readouterr().out
    assert events == ["step"]


def test_only_the_failed_step_runs_again(directory, events, capsys):
    first = CountStep("first", events)
    second = CountStep("second", events, inputs=[first], operands=[first])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(second, "compute_result", lambda results: 1 / 0)
        run_graph(directory, events, [second])
    results = run_graph(directory, events, [second])
    assert events == ["first", "second"]
    assert results[second].count == 2
    assert "  done  first\n  run   second" in capsys.readouterr().out


def test_non_reusable_result_serves_only_the_run_that_computed_it(tmp_path, events):
    first = CountStep("first", events, has_error=True)
    second = CountStep("second", events, data_dependencies=[first], operands=[first])
    assert run_graph(tmp_path, events, [second])[second].count == 2
    run_graph(tmp_path, events, [second])
    assert events == ["first", "second", "first"]


def test_ready_training_steps_run_in_one_pool(tmp_path, events):
    targets = []
    for seed in "ab":
        first_stage = ToyTrainingStep(f"{seed}1")
        targets.append(CountStep(f"score {seed}1", events, inputs=[first_stage]))
        targets.append(ToyTrainingStep(f"{seed}2", inputs=[first_stage]))
    run_graph(tmp_path, events, targets)
    assert events == [["a1", "b1"], "score a1", "score b1", ["a2", "b2"]]


def test_reading_an_undeclared_dependency_fails_although_it_has_run(tmp_path, events):
    first = CountStep("first", events)
    second = CountStep("second", events, operands=[first])
    with pytest.raises(AssertionError, match="'first' is not a declared dependency"):
        run_graph(tmp_path, events, [first, second])
    assert events == ["first", "second"]
