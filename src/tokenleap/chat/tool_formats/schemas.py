"""Reads JSON Schemas, for the formats whose arguments are not JSON: llguidance cannot write their grammar."""

from collections.abc import Mapping
from typing import Any

from tokenleap.chat.tool_formats.base import Schema
from tokenleap.engine.grammar_builder import ANY_TEXT
from tokenleap.errors import OptionError

_UNENFORCEABLE = (
    *("allOf", "oneOf", "not", "if", "pattern", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "dependentRequired", "dependentSchemas", "prefixItems", "contains", "uniqueItems"),
)
_MAX_REFERENCES = 32  # followed in a row; more are taken to be a cycle


def resolve(schema: object, root: Schema) -> Schema:
    """Follows `$ref` within the document `root`. A schema of `true` becomes an empty one."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(schema, Mapping):
            return {}
        if "$ref" not in schema:
            return schema
        reference = str(schema["$ref"])
        start, *keys = reference.split("/")
        schema = root if start == "#" else None
        for key in keys:
            schema = schema.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
        if schema is None:
            raise OptionError(f"the schema has no {reference:.80}")
    raise OptionError("the schema's references run in a circle")


def check_enforceable(schema: Schema) -> Schema:
    if keyword := next((keyword for keyword in _UNENFORCEABLE if schema.get(keyword)), None):
        raise OptionError(f"{keyword} cannot be enforced in this model's format of tool calls; remove it")
    return schema


def as_list(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]


def constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema, "enum")


def types(schema: object, root: Schema) -> set[str]:
    """The types that a value may have. The set is empty if the schema does not say."""
    own = resolve(schema, root)
    options = [own, *(resolve(option, root) for option in as_list(own, "anyOf") + as_list(own, "oneOf"))]
    named = {str(name) for option in options for name in as_list(option, "type")}
    return named | {type_of(value) for option in options for value in constants(option)}


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def properties(schema: Schema) -> list[tuple[str, object, bool]]:
    """For each property: its name, its schema, and whether it is required."""
    declared = schema.get("properties")
    required = [str(name) for name in as_list(schema, "required")]
    known = dict(declared) if isinstance(declared, Mapping) else {}
    return [(name, known.get(name), name in required) for name in dict.fromkeys([*known, *required])]


def bounds(schema: Schema, low: str, high: str) -> tuple[int, int | None]:
    minimum, maximum = schema.get(low, 0), schema.get(high)
    if (
        type(minimum) is not int
        or minimum < 0
        or (maximum is not None and (type(maximum) is not int or maximum < minimum))
    ):
        raise OptionError(f"{low} and {high} must be whole numbers in order, not {minimum!r:.20} and {maximum!r:.20}")
    return minimum, maximum


def string_pattern(schema: Schema) -> str:
    """A regular expression for a string that is written without quotes or escapes."""
    minimum, maximum = bounds(check_enforceable(schema), "minLength", "maxLength")
    return f"/(?s:.{{{minimum},{'' if maximum is None else maximum}}})/" if minimum or maximum is not None else ANY_TEXT
