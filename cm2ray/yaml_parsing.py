"""Parsing the YAML of recipes and overrides, within limits on its depth and expanded size."""

import re
from typing import Any, NamedTuple

import yaml

from cm2ray.errors import UserError, prefix_user_errors

MAX_DEPTH = 32
_MAX_VALUES = 50_000
_MAX_CHARACTERS = 2_000_000
# Text that is copied from a web page has no-break spaces, which YAML does not take for syntax.
_SYNTAX_SPACES = re.compile(r"^[ \xa0]+|(?<=[:,-])\xa0+", re.MULTILINE)


class _Extent(NamedTuple):
    """The size of a node with its aliases expanded."""

    depth: int
    value_count: int
    character_count: int


def _build_error(problem: str, source: yaml.Event | yaml.Node) -> UserError:
    assert source.start_mark is not None
    return UserError(f"line {source.start_mark.line + 1} {problem}")


def _is_merge_key(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.value == "<<" and not node.style


def _list_children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


class _RecipeLoader(yaml.BaseLoader):
    """Keeps scalars as text, resolves merge keys, and rejects duplicate keys."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._value_count = 0
        self._character_count = 0
        self._extents: dict[yaml.Node, _Extent] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Measure each node as it is parsed. An alias counts as the node that it names."""
        event = self.peek_event()
        self._depth += 1
        self._check_limits(self._depth, event)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                raise _build_error("has an alias inside the value that it names", event)
            self._value_count += self._extents[node].value_count
            self._character_count += self._extents[node].character_count
        else:
            self._extents[node] = self._measure_node(node)
            self._value_count += 1
            if isinstance(node, yaml.ScalarNode):
                self._character_count += len(node.value)
        self._check_limits(self._depth + self._extents[node].depth, event)
        return node

    def _measure_node(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1, 1, len(node.value))
        children = [self._extents[child] for child in _list_children(node)]
        return _Extent(
            depth=1 + max((child.depth for child in children), default=0),
            value_count=1 + sum(child.value_count for child in children),
            character_count=sum(child.character_count for child in children),
        )

    def _check_limits(self, depth: int, event: yaml.Event) -> None:
        if depth > MAX_DEPTH:
            raise _build_error(f"is nested more than {MAX_DEPTH} levels deep", event)
        if self._value_count > _MAX_VALUES or self._character_count > _MAX_CHARACTERS:
            raise _build_error(
                f"exceeds the limit of {_MAX_VALUES:,} values and {_MAX_CHARACTERS:,} characters, "
                "counting each alias as the value that it names",
                event,
            )

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        _reject_duplicate_keys(node)
        for key_node, _ in node.value:
            if _is_merge_key(key_node):
                inherited = _combine_merged_mappings(mapping.pop("<<"), key_node)
                return inherited | mapping
        return mapping


def _reject_duplicate_keys(node: yaml.MappingNode) -> None:
    """YAML forbids duplicate keys, but PyYAML keeps the last one without an error."""
    line_by_key: dict[str, int] = {}
    for key_node, _ in node.value:
        key = key_node.value
        line = key_node.start_mark.line + 1
        if key in line_by_key:
            raise yaml.YAMLError(
                f"the key {key!r} on line {line} duplicates the one on line "
                f"{line_by_key[key]}; merge the two"
            )
        line_by_key[key] = line


def _combine_merged_mappings(value: object, key_node: yaml.Node) -> dict[Any, Any]:
    """The value of ``<<`` is a mapping, or a list of mappings in which the earlier ones win."""
    combined: dict[Any, Any] = {}
    mappings = value if isinstance(value, list) else [value]
    for mapping in reversed(mappings):
        if not isinstance(mapping, dict):
            raise _build_error("has a << whose value is no mapping or list of mappings", key_node)
        combined |= mapping
    return combined


def parse_yaml(text: str, source_name: str) -> Any:
    """Scalars stay text until their setting's type is known, so ``007`` and ``no`` survive."""
    if len(text) > _MAX_CHARACTERS:
        raise UserError(f"{source_name} exceeds the limit of {_MAX_CHARACTERS:,} characters")
    text = _SYNTAX_SPACES.sub(lambda match: " " * len(match[0]), text)
    try:
        with prefix_user_errors(source_name):
            return yaml.load(text, _RecipeLoader)
    except yaml.YAMLError as error:
        raise UserError(
            f"{source_name} is not valid YAML: {' '.join(str(error).split())}"
        ) from None
