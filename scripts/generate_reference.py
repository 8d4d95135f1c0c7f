"""Write the manual's reference of settings and commands from the code: ``make reference``."""

import ast
import inspect
import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cache, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import typer

from cm2ray.cli import app
from cm2ray.config.schema import SettingsSchema
from cm2ray.data.settings import SideSettings

DIRECTORY = Path(__file__).parent.parent / "docs/reference"

_NOTICE = "<!-- `make reference` generates this page from the code. Do not edit it. -->"
_SETTINGS_INTRODUCTION = """\
A training command takes each of these keys as `key=value`, and so does a recipe.
The defaults are those of a recipe that sets nothing. The shipped recipes replace many of them.
[Recipes and settings](../settings.md) explains the syntax."""
_COMMANDS_INTRODUCTION = """\
This page has the same text as `cm2ray COMMAND --help`. A path may be an `s3://` URI.
An error in the input gives a short message and exit status 2."""
_SECTION_INTRODUCTIONS = {
    "general": "Only `adapt` takes `carry` and `sides`. It rejects `frozen_precision`, `sensors`, "
    "`store_prompts` and `teacher`.",
    "annotations": "These keys decide how [uncut recordings](../events.md) are read.",
    "clip": "These keys decide what an encoder sees of a clip.",
    "augment": "These keys change a camera's training clips at random.",
    "encoder": "These keys choose a sensor's [encoder](../encoders.md). `adapt` rejects them.",
    "text": "These keys turn a label into a vector. `adapt` rejects them.",
    "loss": "These are the weights of [CM²-Net's loss](../method.md). `adapt` rejects them.",
    "train": "These keys set the optimizer and the batches.",
    "adapters": "These keys size the adapters of CM3T and of `encoder.tuning=adapters`.",
    "backbone": "These keys choose the Video Swin of [`adapt`](../cm3t.md).",
    "prefix": "These keys size the [prefixes](../cm3t-method.md#a-layer) of `adapt`.",
    "cross": "These keys set the [cross-attention](../cm3t-method.md#a-layer) of `adapt`.",
    "task": "These keys set the [task](../cm3t.md#tasks) of `adapt`.",
    "report": "This key sets what [the report](../report.md) shows.",
    "ablate": "These keys choose the variants of [`ablate`](../ablation.md).",
    "search": "These keys set up a [search](../search.md).",
    "sides": "These keys describe each [side](../cm3t.md#side-modalities) of `adapt`.",
}


class Setting(NamedTuple):
    key: str
    default: str
    choices: str
    description: str


@cache
def _read_descriptions(owner: type) -> dict[str, str]:
    """The docstring that follows each field of ``owner``."""
    [definition] = ast.parse(inspect.getsource(owner)).body
    descriptions = {}
    for statement, successor in pairwise(definition.body):
        match statement, successor:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                descriptions[name] = " ".join(text.replace("``", "`").split())
    return descriptions


def _format_value(value: object) -> str:
    if value in (None, ""):
        return ""
    return f"`{json.dumps(value).replace('"', '')}`"


def _format_choices(annotation: Any) -> str:
    """The values of a ``Literal``, of a union of them, or of a collection of them."""
    if get_origin(annotation) is Literal:
        return ", ".join(map(_format_value, get_args(annotation)))
    arguments = [argument for argument in get_args(annotation) if argument not in (..., type(None))]
    choices = list(map(_format_choices, arguments))
    return ", ".join(choices) if all(choices) else ""


def _iterate_section(prefix: str, defaults: Any) -> Iterator[Setting]:
    for field in fields(defaults):
        key = f"{prefix}.{field.metadata.get('alias', field.name)}"
        value = getattr(defaults, field.name)
        if is_dataclass(value):
            yield from _iterate_section(key, value)
            continue
        # The class has the declared default, which `__post_init__` may replace in the instance.
        default = _format_value(getattr(type(defaults), field.name, value))
        description = _read_descriptions(type(defaults)).get(field.name, "")
        yield Setting(key, default, _format_choices(field.type), description)


def iterate_settings() -> Iterator[Setting]:
    for name, field in SettingsSchema.model_fields.items():
        if is_dataclass(field.default):
            yield from _iterate_section(name, field.default)
            continue
        default = "required" if field.is_required() else _format_value(field.default)
        description = _read_descriptions(SettingsSchema).get(name, "")
        yield Setting(name, default, _format_choices(field.annotation), description)
    yield from _iterate_section("sides.NAME", SideSettings())


def _render_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def render_settings() -> str:
    rows_by_section: dict[str, list[Sequence[str]]] = {}
    for key, default, choices, description in iterate_settings():
        section = key.partition(".")[0] if "." in key else "general"
        meaning = f"{description} The values are {choices}." if choices else description
        rows_by_section.setdefault(section, []).append((f"`{key}`", default, meaning))
    blocks = [_NOTICE, "# Settings", _SETTINGS_INTRODUCTION]
    for section, rows in rows_by_section.items():
        table = _render_table(("Key", "Default", "Meaning"), rows)
        blocks += [f"## {section}", _SECTION_INTRODUCTIONS[section], table]
    return "\n\n".join(blocks) + "\n"


def iterate_commands(*names: str) -> Iterator[tuple[str, Any]]:
    """Each command under the group ``names``, with its full name."""
    root = _build_root_command()
    command = reduce(lambda group, name: group.commands[name], names, root)
    if not hasattr(command, "commands"):
        yield " ".join(names), command
        return
    for name in command.commands:
        yield from iterate_commands(*names, name)


@cache
def _build_root_command() -> Any:
    return typer.main.get_command(app)


def list_parameters(command: Any) -> list[Any]:
    return [parameter for parameter in command.params if not parameter.hidden]


def _is_option(parameter: Any) -> bool:
    return parameter.param_type_name == "option"


def _format_parameter_name(parameter: Any) -> str:
    if _is_option(parameter):
        return f"{parameter.opts[0]} {parameter.metavar or ''}".strip()
    return parameter.metavar or parameter.name.upper()


def _describe_parameter(parameter: Any) -> Sequence[str]:
    if parameter.required:
        default = "required"
    elif parameter.default is False:
        default = ""
    else:
        default = _format_value(parameter.default)
    return f"`{_format_parameter_name(parameter)}`", default, parameter.help


def _render_command(name: str, command: Any) -> Iterator[str]:
    parameters = list_parameters(command)
    usage = [_format_parameter_name(item) for item in parameters if not _is_option(item)]
    if any(map(_is_option, parameters)):
        usage.append("[OPTIONS]")
    yield f"## {name}"
    yield f"`cm2ray {name} {' '.join(usage)}`"
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        # This mark keeps the lines of an example from being wrapped.
        is_example = paragraph.startswith("\b")
        yield f"```{paragraph[1:]}\n```" if is_example else paragraph
    rows = list(map(_describe_parameter, parameters))
    yield _render_table(("Argument", "Default", "Meaning"), rows)


def render_commands() -> str:
    blocks = [_NOTICE, "# Commands", _COMMANDS_INTRODUCTION]
    for name, command in iterate_commands():
        blocks += _render_command(name, command)
    return "\n\n".join(blocks) + "\n"


def render_pages() -> dict[Path, str]:
    return {
        DIRECTORY / "settings.md": render_settings(),
        DIRECTORY / "commands.md": render_commands(),
    }


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text)
