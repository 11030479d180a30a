"""Reads a schema as a list of plain alternatives, for the formats whose values are not JSON, and for parsers."""

import json
import operator
from collections.abc import Callable, Iterable
from typing import Any

from tokenleap.engine.schemas.enforced import TYPES, EnforcedSchema, Json, Subschema
from tokenleap.errors import OptionError

MAX_ALTERNATIVES = 256  # This is the limit for one value.
_MAX_STEPS = 50_000

_LIMITS: dict[str, tuple[tuple[str, ...], Callable[[Any, Any], bool]]] = {
    "minimum": (("number", "integer"), operator.ge),
    "maximum": (("number", "integer"), operator.le),
    "exclusiveMinimum": (("number", "integer"), lambda value, bound: isinstance(bound, bool) or value > bound),
    "exclusiveMaximum": (("number", "integer"), lambda value, bound: isinstance(bound, bool) or value < bound),
    "minLength": (("string",), lambda value, bound: len(value) >= bound),
    "maxLength": (("string",), lambda value, bound: len(value) <= bound),
    "minItems": (("array",), lambda value, bound: len(value) >= bound),
    "maxItems": (("array",), lambda value, bound: len(value) <= bound),
}


class Alternatives:
    """An alternative has one `type`, and no reference, allOf or anyOf at its top.

    The work that one object may do is limited, so make one for each job.
    """

    def __init__(self, schema: EnforcedSchema) -> None:
        self.schema = schema
        self._known: dict[str, list[Json] | None] = {}  # A reference has None while it is being read.
        self._steps = 0

    def of(self, schema: Subschema, place: str = "") -> list[Json]:
        """A value fits the schema if it fits any of them."""
        if isinstance(schema, bool):
            return [{"type": kind} for kind in TYPES if schema and kind != "integer"]
        own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}
        kinds = own.get("type") or [kind for kind in TYPES if kind != "integer"]
        found = [own | {"type": kind} for kind in (kinds if isinstance(kinds, list) else [kinds])]
        groups = [self.of(each, place) for each in schema.get("allOf", ())]
        for key in ("anyOf", "oneOf"):
            if key in schema:
                groups.append([option for each in schema[key] for option in self.of(each, place)])
        if "oneOf" in schema:  # Those that anyOf can stand for have been rewritten.
            self.schema.give_up("oneOf", place, " in this model's format of tool calls")
        if "$ref" in schema:
            groups.append(self._referred(schema["$ref"], place))
        for group in groups:
            found = self._distinct((self._merged(a, b, place) for a in found for b in group), place)
        self._step()
        return [each for each in found if each.get("enum", True)]

    def fits(self, value: Any, schema: Subschema) -> bool:
        """Patterns, formats, multiples and the number of properties are not checked."""
        return any(self.fits_alternative(value, option) for option in self.of(schema))

    def fits_alternative(self, value: Any, option: Json) -> bool:
        self._step()
        kind = type_of(value)
        if option["type"] != kind and (option["type"], kind) != ("number", "integer"):
            return False
        if "enum" in option and not any(type_of(each) == kind and each == value for each in option["enum"]):
            return False
        if not all(
            test(value, option[key]) for key, (kinds, test) in _LIMITS.items() if key in option and kind in kinds
        ):
            return False
        if kind == "array":
            return all(self.fits(item, item_schema(option, index)) for index, item in enumerate(value))
        if kind == "object":
            present = all(name in value for name in option.get("required", ()))
            return present and all(self.fits(item, property_schema(option, name)) for name, item in value.items())
        return True

    def constants(self, option: Json) -> list[Any]:
        """Returns the values of its `enum` that fit the rest of it."""
        rest = {key: value for key, value in option.items() if key != "enum"}
        return [value for value in option["enum"] if self.fits_alternative(value, rest)]

    def _referred(self, reference: str, place: str) -> list[Json]:
        if reference not in self._known:
            self._known[reference] = None
            self._known[reference] = self.of(self.schema.definitions[reference], place)
        if (known := self._known[reference]) is None:
            raise self.schema.error("$ref", place, "runs in a circle with no value in between")
        return known

    def _distinct(self, options: Iterable[Json | None], place: str) -> list[Json]:
        distinct = {}
        for option in filter(None, options):
            distinct[json.dumps(option)] = option
            if len(distinct) > MAX_ALTERNATIVES:
                raise self.schema.error("anyOf", place, f"has more than the limit of {MAX_ALTERNATIVES} alternatives")
        return list(distinct.values())

    def _merged(self, a: Json, b: Json, place: str) -> Json | None:
        """What fits both, or None if nothing can."""
        self._step()
        if a["type"] != b["type"] and {a["type"], b["type"]} != {"number", "integer"}:
            return None
        merged = a | b | {"type": min(a["type"], b["type"])}
        if names := [*a.get("properties", ()), *b.get("properties", ())]:
            merged["properties"] = {name: _both(property_schema(a, name), property_schema(b, name)) for name in names}
        for key in a.keys() & b.keys() - {"type", "properties"}:
            if key == "required":
                merged[key] = list(dict.fromkeys(a[key] + b[key]))
            elif key == "enum":
                others = {json.dumps(value, sort_keys=True) for value in b[key]}
                merged[key] = [value for value in a[key] if json.dumps(value, sort_keys=True) in others]
            elif key in ("items", "additionalProperties"):
                merged[key] = _both(a[key], b[key])
            elif key in _LIMITS or key in ("minProperties", "maxProperties"):
                merged[key] = (max if "min" in key.lower() else min)(a[key], b[key])
            elif a[key] != b[key]:
                self.schema.give_up(f"a second {key}", place, " in this model's format of tool calls")
        return merged

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise OptionError(f"{self.schema.subject} has too many combinations of alternatives; simplify it")


def type_of(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def property_schema(option: Json, name: str) -> Subschema:
    others = True if "patternProperties" in option else option.get("additionalProperties", True)
    schema: Subschema = option.get("properties", {}).get(name, others)
    return schema


def item_schema(option: Json, index: int) -> Subschema:
    first = option.get("prefixItems", ())
    schema: Subschema = first[index] if index < len(first) else option.get("items", True)
    return schema


def _both(a: Subschema, b: Subschema) -> Subschema:
    if a is False or b is False:
        return False
    return b if a is True or a == b else a if b is True else {"allOf": [a, b]}
