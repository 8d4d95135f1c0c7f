import subprocess
import sys

import pytest
import yaml

import cm2ray
from cm2ray.config import list_shipped_recipes, load_settings, parse_arguments
from cm2ray.errors import UserError
from cm2ray.yaml_parsing import parse_yaml


def load_arguments(*arguments):
    return load_settings(*parse_arguments(arguments))


def test_overrides_are_converted_to_setting_types():
    settings = load_arguments(
        "laptop-clip",
        "manifest=a=b #1.csv",
        "output=007",
        "modalities=[no, 1]",
        "train.lr=1e-4",
        "loss.lambda=0.25",
        "loss.omega={no: 2}",
        "augment.flip=true",
        "workers=null",
        "text.descriptions.looking (e.g. searching)=${x}",
    )
    assert (settings.manifest, settings.output) == ("a=b #1.csv", "007")
    assert settings.modalities == ["no", "1"]
    assert settings.train.lr == 1e-4
    assert settings.loss.lambda_ == 0.25
    assert settings.loss.omega == {"no": 2}
    assert settings.augment.flip is True
    assert settings.workers is None
    assert settings.text.descriptions == {"looking (e.g. searching)": "${x}"}
    assert settings.encoder.tuning == "frozen"
    assert load_arguments("modalities=rgb,ir").modalities == ["rgb", "ir"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["epoch=3"], "Unknown key 'epoch'. Did you mean 'epochs'"),
        (["epsilon=1"], "Did you mean 'loss.epsilon'"),
        (["train.batchsize=4"], "Did you mean 'train.batch_size'"),
        (["loss.lamda=1"], "Did you mean 'loss.lambda'"),
        (["zero=4"], "zero is '4'; expected less than or equal to 3"),
        (["train.lr=nan"], "train.lr is 'nan'"),
        (["encoder.changed_tokens=some"], "is 'some'; expected 'auto' or a valid number"),
        (["train.group_size=5"], "train: group_size must be at least 2 and divide"),
        (["modalities=[rgb,RGB]"], "names a sensor twice"),
        (["modalities=[rgb"], "modalities is not valid YAML"),
        (["laptop"], "manifest is not set"),
        (["laptpo"], "Did you mean 'laptop'"),
        (["demo", "epochs"], "not of the form key=value"),
    ],
)
def test_invalid_setting_error_names_key(arguments, message):
    with pytest.raises(UserError, match=message):
        load_arguments(*arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {lr: 0.5}\nepochs: 2\ntrain: {warmup: 0.2}", "'train' on line 4 .* line 2"),
        ("train:\n  lr: 0.5\n  'lr': 0.1", "'lr' on line 4 .* line 3"),
        ("sensors: {ir: {loss: {tau: 1, tau: 2}}}", "'tau' on line 2"),
        ("extends: laptop", "'extends' on line 2"),
    ],
)
def test_recipe_with_duplicate_key_is_rejected(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(f"extends: demo\n{text}\n")
    with pytest.raises(UserError, match=message):
        load_arguments(str(tmp_path / "recipe.yaml"))


def test_override_with_duplicate_key_is_rejected():
    with pytest.raises(UserError, match="the key 'lr' on line 1 duplicates"):
        load_arguments("train={lr: 0.5, lr: 0.1}")


def test_last_argument_for_a_key_wins():
    assert load_arguments("train.lr=0.1", "train={lr: 0.2}", "train.lr=0.3").train.lr == 0.3


def test_compatible_overrides_are_merged():
    settings = load_arguments("epochs=2", "epochs=2", "train={lr: 0.5}", "train.warmup=0.2")
    assert (settings.epochs, settings.train.lr, settings.train.warmup) == (2, 0.5, 0.2)


@pytest.mark.parametrize("command", ["continual", "search", "ablate"])
def test_manifest_without_recipe_is_rejected(cli, tmp_path, command):
    status, _, errors = cli(command, "manifest=clips.csv", f"output={tmp_path}")
    assert status == 2 and "needs a recipe as the first argument, such as laptop" in errors


@pytest.mark.parametrize("function_name", ["continual", "search"])
def test_python_api_rejects_manifest_without_recipe(tmp_path, function_name):
    with pytest.raises(UserError, match="such as laptop"):
        getattr(cm2ray, function_name)(manifest=tmp_path / "clips.csv", output=tmp_path)


def test_demo_recipe_applies_when_named_or_without_manifest():
    assert load_arguments() == load_arguments("demo") == load_arguments("manifest=demo")
    assert load_arguments("demo", "manifest=clips.csv").encoder == load_arguments().encoder


def test_unknown_key_is_rejected_before_ray_or_torch_is_imported():
    code = "import sys; sys.modules.update(ray=None, torch=None); import cm2ray.__main__"
    process = subprocess.run(
        [sys.executable, "-c", code, "continual", "sed=1"], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (
        2,
        "error: Unknown key 'sed'. Did you mean 'seed'?\n",
    )


def test_recipe_inherits_from_parent_and_rejects_cycle(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: demo\ntrain: {lr: 0.5}\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ntrain:\n  batch_size: 4\n")
    settings = load_settings(tmp_path / "mine.yaml", {"train": {"warmup": 0.3}, "output": tmp_path})
    assert (settings.train.lr, settings.train.batch_size, settings.train.warmup) == (0.5, 4, 0.3)
    assert (settings.encoder.weights, settings.output) == ("random", str(tmp_path))
    (tmp_path / "base.yaml").write_text("extends: mine.yaml\n")
    with pytest.raises(UserError, match="extends itself"):
        load_arguments(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize("recipe", list_shipped_recipes())
def test_saved_settings_load_as_equal_recipe(recipe, tmp_path):
    settings = load_arguments(recipe, "manifest=clips.csv", "output=out")
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(settings.to_tree()))
    assert load_arguments(str(tmp_path / "saved.yaml")) == settings


def test_driveact_recipe_matches_paper():
    settings = load_arguments("driveact", "manifest=clips.csv")
    assert (settings.clip.frames, settings.clip.size, settings.epochs) == (8, 224, 100)
    assert (settings.loss.lambda_, settings.loss.tau, settings.train.lr) == (0.5, 1, 1e-5)
    assert (settings.encoder.changed_tokens, settings.encoder.tuning) == (1, "full")
    assert not (settings.encoder.motion_readout or settings.store_prompts or settings.text.centre)


def test_sensor_overrides_apply_and_new_encoder_type_inherits_nothing():
    sensor_overrides = {"sensors.ir.encoder.tuning": "frozen", "sensors.ir.encoder.type": "x3d"}
    settings = load_settings("demo", sensor_overrides | {"sensors.ir.loss.lambda": 0.1})
    ir = settings.get_sensor_settings("ir")
    rgb = settings.get_sensor_settings("rgb")
    assert (ir.encoder.type, ir.encoder.tuning, ir.encoder.width) == ("x3d", "frozen", None)
    assert (ir.loss.lambda_, ir.train) == (0.1, rgb.train)
    assert (rgb.encoder.type, rgb.encoder.width, rgb.loss.lambda_) == ("uniformerv2", 64, 0.5)
    for key, message in (
        ("sensors.ir.loss.epsilom", "sensors.ir: Unknown key .* 'loss.epsilon'"),
        ("sensors.ir.seed", "sensors.ir: 'seed' is not one of"),
        ("sensors.ir.encoder.width", "width is for uniformerv2"),
    ):
        with pytest.raises(UserError, match=message):
            load_settings("demo", sensor_overrides | {key: 1})


def test_merge_keys_prefer_explicit_keys_and_then_earlier_mappings():
    text = """
first: &first {a: w, b: x}
second: &second {<<: *first, b: y, c: z}
both: {d: v, <<: [*first, *second], a: u}
quoted: {"<<": t}
"""
    assert parse_yaml(text, "recipe") == {
        "first": {"a": "w", "b": "x"},
        "second": {"a": "w", "b": "y", "c": "z"},
        "both": {"a": "u", "b": "x", "c": "z", "d": "v"},
        "quoted": {"<<": "t"},
    }


def test_recipe_shares_sensor_settings_through_merge_key(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "extends:\xa0demo\nsensors:\n\xa0\xa0ir: &ir {epochs: 3, train: {lr: 0.5}}\n"
        "  depth: {<<: *ir, epochs: 4}\n"
    )
    depth = load_arguments(str(tmp_path / "recipe.yaml")).get_sensor_settings("depth")
    assert (depth.epochs, depth.train.lr) == (4, 0.5)


def nest_aliases(template, count):
    lines = [f"a{n + 1}: &a{n + 1} {template.replace('*', f'*a{n}')}" for n in range(count)]
    return "\n".join(["a0: &a0 {key: value}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nest_aliases("[*, *, *, *, *, *, *, *, *]", 12), "exceeds the limit of 50,000 values"),
        (nest_aliases("{<<: [*, *, *, *, *, *]}", 12), "exceeds the limit of 50,000 values"),
        (nest_aliases("[*]", 1000), "nested more than 32 levels"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]", "2,000,000 characters"),
        ("a: " + "[" * 1000 + "]" * 1000, "line 1 is nested more than 32 levels"),
        ("a: &a [*a]", "alias inside the value that it names"),
        ("a: {<<: text}", "no mapping"),
    ],
    ids=range(7),
)
def test_recipe_beyond_limits_is_rejected(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_arguments(str(tmp_path / "recipe.yaml"))


@pytest.mark.parametrize("argument", ["loss=" + "{a: " * 1000, "a." * 1000 + "a=1"], ids=len)
def test_deeply_nested_override_is_rejected(argument):
    with pytest.raises(UserError, match="more than 32 levels"):
        load_arguments(argument)
