"""Reads JSON Schemas, for the formats whose arguments are not JSON and so get their grammar from us."""

from collections.abc import Mapping
from typing import Any

from tokenleap.engine.grammar_builder import ANY_TEXT
from tokenleap.errors import OptionError
from tokenleap.server.tools.format import Schema

_UNSPELLABLE = (
    *("allOf", "oneOf", "not", "if", "pattern", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "dependentRequired", "dependentSchemas", "prefixItems", "contains", "uniqueItems"),
)
_MAX_CHAIN = 32  # of references, which may run in a circle


def resolved(schema: object, root: Schema) -> Schema:
    """With a `$ref` into the same document followed. A schema of `true` becomes an empty one."""
    for _ in range(_MAX_CHAIN):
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


def spellable(schema: Schema) -> Schema:
    if keyword := next((keyword for keyword in _UNSPELLABLE if schema.get(keyword)), None):
        raise OptionError(f"{keyword} cannot be enforced in this model's format of tool calls; remove it")
    return schema


def listed(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]


def constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def types(schema: object, root: Schema) -> set[str]:
    """The types that a value may have. It is empty if the schema does not say."""
    own = resolved(schema, root)
    options = [own, *(resolved(option, root) for option in listed(own, "anyOf") + listed(own, "oneOf"))]
    named = {str(name) for option in options for name in listed(option, "type")}
    return named | {type_of(value) for option in options for value in constants(option)}


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def properties(schema: Schema) -> list[tuple[str, object, bool]]:
    """Each one's name and schema, and whether it is required."""
    declared = schema.get("properties")
    required = [str(name) for name in listed(schema, "required")]
    known = dict(declared) if isinstance(declared, Mapping) else {}
    return [(name, known.get(name), name in required) for name in dict.fromkeys([*known, *required])]


def bounds(schema: Schema, low: str, high: str) -> tuple[int, int | None]:
    least, most = schema.get(low, 0), schema.get(high)
    if type(least) is not int or least < 0 or (most is not None and (type(most) is not int or most < least)):
        raise OptionError(f"{low} and {high} must be whole numbers in order, not {least!r:.20} and {most!r:.20}")
    return least, most


def text_of(schema: Schema) -> str:
    """A regular expression for a string that is written without quotes or escapes."""
    least, most = bounds(spellable(schema), "minLength", "maxLength")
    return f"/(?s:.{{{least},{'' if most is None else most}}})/" if least or most is not None else ANY_TEXT
