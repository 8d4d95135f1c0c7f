import json
import shutil
from types import SimpleNamespace

import pytest
from background_job import BackgroundJob
from hypothesis import given
from hypothesis import strategies as st
from support import get_executed_steps, run_cli, run_job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from cm2ray.config import load_settings, parse_arguments
from cm2ray.model.serialization import read_metadata
from cm2ray.pipeline.run import METHODS
from cm2ray.pipeline.runtimes import build_runtime_settings
from cm2ray.pipeline.search.journal import Journal, Trial
from cm2ray.pipeline.search.space import Space
from cm2ray.pipeline.search.study import estimate_importance, propose_values
from cm2ray.runtime.hardware import plan_hardware

SENSORS = ["rgb", "ir", "depth"]


def parse_settings(*arguments):
    return load_settings(*parse_arguments([*arguments, "manifest=m", "output=o"]))


def build_spaces(settings):
    """The space of each of the method's stages, by the stage's name."""
    manifest = SimpleNamespace(modalities=["rgb"])
    dataset = SimpleNamespace(sensors=SENSORS, new_sensors=SENSORS, manifest=manifest)
    context = SimpleNamespace(settings=settings, dataset=dataset, extended_model=None)
    stages = METHODS[settings.method].list_search_stages(context)
    return {stage.name: Space(settings, stage.scope) for stage in stages}


def list_losses(history):
    return [metrics["loss"] for metrics in history]


def test_default_space_has_only_keys_that_affect_stage():
    demo = parse_settings("demo")
    with_adapters = parse_settings("demo", "sensors.ir.encoder.tuning=adapters")
    assert build_spaces(demo)["rgb"].recipe_values == {"loss.lambda": 0.5}
    spaces = build_spaces(with_adapters)
    assert set(spaces["ir"].recipe_values) == {"loss.lambda", "loss.epsilon", "adapters.ratio"}
    last_space = spaces["depth"]
    expected_keys = {"loss.lambda", "loss.epsilon", "loss.omega.rgb", "loss.omega.ir"}
    assert set(last_space.recipe_values) == expected_keys
    values = last_space.recipe_values | {"loss.omega.ir": 0.2, "loss.epsilon": 2.0}
    changed_settings = last_space.apply_values(values)
    depth_loss = changed_settings.get_sensor_settings("depth").loss
    assert depth_loss.get_prompt_weights(["rgb", "ir"]) == {"rgb": 1.0, "ir": 0.4}
    assert changed_settings.get_sensor_settings("ir").loss == demo.loss
    assert last_space.apply_values(last_space.recipe_values) == with_adapters


def test_default_space_has_adapter_ratio_for_each_swin_stage():
    space = build_spaces(parse_settings("epic100"))["rgb"]
    assert list(space.recipe_values.values()) == [0.25, 0.25, 0.25, 0.375]
    assert space.apply_values({"adapters.ratio.2": 0.5}).adapters.ratio == (0.25, 0.5, 0.25, 0.375)


def test_proposed_values_have_type_of_their_key(tmp_path):
    settings = parse_settings(
        "cm3t-laptop",
        "search.space.train.batch_size={low: 4, high: 64, log: true}",
        "search.space.augment.flip={choices: [true]}",
        "search.space.sides.audio.stages={choices: [[1], [3, 4]]}",
    )
    space = build_spaces(settings)["rgb"]
    journal = Journal(f"{tmp_path}/journal.json")
    draws = [space.apply_values(propose_values(space, journal, attempt)) for attempt in range(20)]
    assert {draw.augment.flip for draw in draws} == {False, True}
    stages = {draw.get_side_settings("audio").stages for draw in draws}
    assert stages == {(1,), (3, 4), (1, 2, 3, 4)}
    assert all(4 <= draw.train.batch_size <= 64 for draw in draws)


def test_study_approaches_known_optimum_and_ranks_its_parameter_first(tmp_path):
    space = build_spaces(parse_settings("demo", "search.trials=30"))["ir"]
    journal = Journal(f"{tmp_path}/journal.json")
    for number in range(30):
        values = propose_values(space, journal, 0)
        history = [{"val_score": 100 - 100 * abs(values["loss.lambda"] - 0.8), "val_loss": 1}]
        journal.trials.append(Trial(number, values, "", "finished", history))
    assert journal.best_trial.values["loss.lambda"] == pytest.approx(0.8, abs=0.02)
    assert estimate_importance(space, journal)["loss.lambda"] > 0.7


@given(
    node_cpus=st.lists(st.integers(1, 16), min_size=1, max_size=6),
    workers=st.none() | st.integers(1, 4),
    concurrency=st.none() | st.integers(1, 6),
)
def test_concurrent_trials_fit_the_cluster_together(node_cpus, workers, concurrency):
    settings = build_runtime_settings(parse_settings("demo", f"workers={workers or 'null'}"))
    hardware = plan_hardware(node_cpus, 0, settings, concurrency)
    total_worker_count = hardware.worker_count * hardware.group_count
    slot_counts = (int(cpus / hardware.cpus_per_worker + 1e-9) for cpus in node_cpus)
    assert sum(slot_counts) >= total_worker_count
    expected_group_count = concurrency or max(len(node_cpus) // hardware.worker_count, 1)
    assert hardware.group_count == expected_group_count


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("search.space.train.rl={low: 0, high: 1}", "Did you mean 'train.lr'"),
        ("search.space.loss.lambda={low: 0, high: 2}", "lambda"),
        ("search.space.loss.lambda={low: 1}", "give low and high"),
        ("search.space.seed={choices: [1]}", "seed cannot be searched"),
        ("search.space.adapters.ratio={choices: [0.5]}", "has no effect"),
        ("search.space.loss.omega.rbg={low: 0, high: 1}", "Did you mean 'rgb'"),
        ("search.space.train.new_lr={low: 0.1, high: 1}", "Set it to a number"),
        ("search.space.train.lr=[0.1,0.2]", "or {choices: [...]}, and train.lr has"),
    ],
)
def test_search_rejects_invalid_space_before_writing_output(
    demo_manifest, tmp_path, cli, argument, message
):
    status, _, errors = cli(
        "search", "demo", f"manifest={demo_manifest}", f"output={tmp_path}", argument
    )
    assert status == 2 and message in errors
    assert not list(tmp_path.iterdir())


def train_in_process(output, *arguments):
    """The loss of each epoch of ``cm2ray continual`` on one sensor."""
    assert get_executed_steps(run_cli("continual", *arguments, f"output={output}"))
    [record] = output.glob("cache/stage/*/done.json")
    return list_losses(json.loads(record.read_text())["history"])


def assert_dashboards_agree(output):
    """Tune's experiment and TensorBoard have the trials, scores and states of ``search.json``."""
    from ray.tune import ExperimentAnalysis

    [stage] = json.loads((output / "search.json").read_text())
    analysis = ExperimentAnalysis(str(output / "tune/rgb"))
    tune_trials = {str(trial): trial for trial in analysis.trials}
    assert sorted(tune_trials) == [trial["name"] for trial in stage["trials"]]
    assert str(analysis.get_best_trial("score", "max")) == f"rgb-trial-{stage['winner']}"
    for trial in stage["trials"]:
        tune_trial = tune_trials[trial["name"]]
        assert tune_trial.last_result["state"] == trial["state"]
        assert tune_trial.status == ("ERROR" if trial["error"] else "TERMINATED")
        events = EventAccumulator(str(output / "tensorboard" / trial["name"])).Reload()
        content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        hyperparameters = metadata.parse_session_start_info_plugin_data(content).hparams
        assert hyperparameters["state"].string_value == trial["state"]
        if not trial["error"]:
            best = max(trial["history"], key=lambda row: (row["val_score"], -row["val_loss"]))
            score = best["val_score"] - best["val_loss"] / 1000
            actual = [
                trial["score"],
                tune_trial.last_result["score"],
                events.Scalars("score")[-1].value,
            ]
            assert actual == pytest.approx([score] * 3)


@pytest.mark.cluster
def test_tune_trial_trains_with_searched_loss_weight(demo_manifest, tiny_clip, tmp_path, cli):
    output = tmp_path / "search"
    arguments = [
        "demo",
        f"manifest={demo_manifest}",
        f"text.weights={tiny_clip}",
        "modalities=[rgb]",
        "epochs=2",
        "device=cpu",
    ]
    search_arguments = [
        f"output={output}",
        "search.trials=2",
        "search.grace=3",
        "search.space.loss.lambda={choices: [0.9]}",
    ]
    status, _, errors = cli("search", *arguments, *search_arguments)
    assert status == 0, errors
    [stage] = json.loads((output / "search.json").read_text())
    trials = stage["trials"]
    assert [trial["values"] for trial in trials] == [{"loss.lambda": 0.5}, {"loss.lambda": 0.9}]
    assert [trial["state"] for trial in trials] == ["finished", "finished"]

    recipe_losses = train_in_process(tmp_path / "recipe", *arguments)
    searched_losses = train_in_process(tmp_path / "searched", *arguments, "loss.lambda=0.9")
    # DeepSpeed's worker and this process round differently, by far less than loss.lambda's effect.
    assert list_losses(trials[0]["history"]) == pytest.approx(recipe_losses, rel=1e-4)
    assert list_losses(trials[1]["history"]) == pytest.approx(searched_losses, rel=1e-4)
    assert searched_losses != pytest.approx(recipe_losses, rel=1e-2)

    best_values = trials[stage["winner"] - 1]["values"]
    best_loss = load_settings(output / "best.yaml", {}).get_sensor_settings("rgb").loss
    expected_settings = parse_settings("demo", f"loss.lambda={best_values['loss.lambda']}")
    assert best_loss == expected_settings.loss
    rerun = run_cli("search", *arguments, *search_arguments)
    assert get_executed_steps(rerun) == []
    assert rerun.stdout.count("(earlier)") == 2
    assert_dashboards_agree(output)
    assert run_cli("cache", output, "--prune").returncode == 0
    assert run_cli("search", *arguments, *search_arguments).stdout.count("(earlier)") == 2


@pytest.mark.cluster
@pytest.mark.slow
def test_killed_search_resumes_past_stopped_and_failed_trials(demo_manifest, tiny_clip, tmp_path):
    """The learning rates are the recipe's, one too small to learn and one that overflows."""
    output = tmp_path / "out"
    arguments = [
        "demo",
        f"manifest={demo_manifest}",
        f"output={output}",
        f"text.weights={tiny_clip}",
        "modalities=[rgb]",
        "epochs=12",
        "search.grace=3",
        "search.trials=9",
        "search.space.train.lr={choices: [1e-9, 1e12]}",
    ]
    with BackgroundJob("search", *arguments) as first_run:
        first_run.wait_for(lambda: "rgb-trial-1 (train.lr=0.001): finished" in first_run.output)
        first_run.kill()
    [partial_stage] = json.loads((output / "search.json").read_text())
    assert (partial_stage["complete"], partial_stage["trials"][0]["state"]) == (False, "finished")
    rerun = run_job("search", *arguments)
    assert not (output / "_previous").exists()
    assert get_executed_steps(rerun) == ["score rgb", "calibrate and measure", "write the report"]
    assert "(earlier)" in rerun.stdout

    [stage] = json.loads((output / "search.json").read_text())
    trials = {trial["values"]["train.lr"]: trial for trial in stage["trials"]}
    recipe_trial, stopped_trial, failed_trial = trials[1e-3], trials[1e-9], trials[1e12]
    assert (len(stage["trials"]), stage["winner"], recipe_trial["number"]) == (3, 1, 1)
    assert (stopped_trial["state"], len(stopped_trial["history"])) == ("stopped", 3)
    assert failed_trial["state"] == "failed" and "The loss became" in failed_trial["error"]
    # The stopped trial's workers did not run to the last epoch, and its checkpoints are removed.
    assert len(list(output.glob("cache/stage/*/done.json"))) == 1
    assert not list(output.glob("cache/stage/*/checkpoints/*"))
    assert_dashboards_agree(output)

    curves = output / "tensorboard/rgb-trial-1"
    events = EventAccumulator(str(curves)).Reload()
    expected_losses = list_losses(recipe_trial["history"])
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(expected_losses)
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hyperparameters = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hyperparameters["train.lr"].number_value == 1e-3

    shutil.copytree(output / "model", tmp_path / "best")
    assert get_executed_steps(run_cli("continual", output / "best.yaml")) == []
    assert read_metadata(str(output / "model")) == read_metadata(str(tmp_path / "best"))
