"""Rewrites a caller's JSON Schema into what a grammar will enforce, and says by name what it will not."""

import json
import math
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeAlias
from urllib.parse import unquote

from tokenleap.checks import shown
from tokenleap.errors import OptionError, first_line

MAX_DEPTH = 100  # It counts subschemas, with references followed.
MAX_SUBSCHEMAS = 10_000

Json: TypeAlias = dict[str, Any]
Subschema: TypeAlias = Json | bool

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # The sign points outwards.
_UNENFORCEABLE = (
    *("uniqueItems", "contains", "not", "if", "propertyNames", "dependentRequired", "dependentSchemas"),
    *("dependencies", "unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
)
_RULES_NOTHING_OUT: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "not": (False,),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), ({},)),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), (True, {})),
}
_JOINERS = ("$ref", "allOf", "anyOf", "oneOf")
_OF_CONTAINERS = ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "items")
_LARGEST_BOUND = 9 * 10**18  # llguidance reads a bound as a double, and needs it to fit 64 bits.
_LARGEST_EXACT = 2**53


class _Closing(Enum):
    """Whether an object may have only the properties that are listed for it."""

    ALL = auto()
    INSIDE = auto()  # The schema is one of several for this value, and the one that joins them closes it.
    NONE = auto()  # Several schemas describe the values inside it too.


class EnforcedSchema:
    """`root` has only the keywords that constrain, and its references all lead to its own `$defs`.

    What cannot be enforced is an OptionError if `strict`, and else is left out and named in `warnings`. `subject` says
    in both whose schema it is.
    """

    def __init__(self, schema: object, subject: str = "the schema", *, strict: bool = True) -> None:
        self.subject, self.strict = subject, strict
        self.warnings: dict[str, None] = {}
        if not isinstance(schema, Mapping):
            raise OptionError(f"a schema must be a JSON Schema object, not {shown(schema)}")
        try:
            self._given: Json = json.loads(json.dumps(dict(schema), allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError(f"{subject} is not JSON: {first_line(error)}") from None
        self.definitions: dict[str, Subschema] = {}  # The keys are references.
        self._references: dict[tuple[int, _Closing], str] = {}
        self._heights: dict[str, int] = {}
        self._count = self._deepest = 0
        root = self._rewrite(self._given, "", 0, _Closing.ALL, ())
        assert isinstance(root, dict)
        self.root = root

    def standalone(self, schema: Json) -> Json:
        """A subschema of `root` with the definitions that it needs, as a document."""
        needed: Json = {}
        unread: list[Any] = [schema]
        while unread:
            for node in _objects_in(unread.pop()):
                if isinstance(ref := node.get("$ref"), str) and ref in self.definitions and ref not in needed:
                    needed[ref] = self.definitions[ref]
                    unread.append(needed[ref])
        return schema | ({"$defs": {ref.rpartition("/")[2]: each for ref, each in needed.items()}} if needed else {})

    def give_up(self, keyword: str, place: str, why: str = "") -> None:
        message = f"{self.subject}: {keyword}{_of(place)} cannot be enforced{why}"
        if self.strict:
            raise OptionError(f"{message}; remove it")
        self.warnings[message] = None

    def error(self, keyword: str, place: str, complaint: str) -> OptionError:
        return OptionError(f"{self.subject}: {keyword}{_of(place)} {complaint}")

    def _rewrite(self, node: Any, place: str, depth: int, closing: _Closing, entered: tuple[str, ...]) -> Subschema:
        """`place` is the nearest property's name, and `entered` the references followed since the value began."""
        self._visit(depth)
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise self.error("a subschema", place, f"must be an object, not {node!r:.40}")
        out = self._scalar_keywords(node, place)
        joins = sum(len(self._list(node, key, place)) if key == "allOf" else key in node for key in _JOINERS)
        alone = joins == 0 or (joins == 1 and not any(key in node for key in _OF_CONTAINERS))
        members = [node] if alone or closing is not _Closing.ALL else self._members(node, place)
        names = [name for member in members for name in self._mapping(member, "properties", place)]
        if len(set(names)) < len(names) or sum("items" in member for member in members) > 1:
            inside = joined = _Closing.NONE
        else:
            inside = _Closing.NONE if closing is _Closing.NONE else _Closing.ALL
            joined = closing if alone or closing is _Closing.NONE else _Closing.INSIDE

        def value(child: Any, name: str = place) -> Subschema:
            return self._rewrite(child, name, depth + 1, inside, ())

        if "properties" in node:
            out["properties"] = {
                name: value(each, name) for name, each in self._mapping(node, "properties", place).items()
            }
        if patterns := self._mapping(node, "patternProperties", place):
            out["patternProperties"] = {pattern: value(each) for pattern, each in patterns.items()}
        first, rest = ("items", "additionalItems") if isinstance(node.get("items"), list) else ("prefixItems", "items")
        if first in node:
            out["prefixItems"] = [value(each) for each in self._list(node, first, place)]
        for given, key in ((rest, "items"), ("additionalProperties", "additionalProperties")):
            if given in node:
                out[key] = value(node[given])
        closes = closing is _Closing.ALL and names and "additionalProperties" not in node
        if closes and not any(map(_asks_for_others, members)):
            required = [name for member in members for name in self._list(member, "required", place)]
            listed = out.get("properties", {})
            out["properties"] = listed | {str(name): True for name in (*names, *required) if str(name) not in listed}
            out["additionalProperties"] = False

        overlapping = "oneOf" in node and not self._are_disjoint(self._list(node, "oneOf", place), place)
        for key in (key for key in ("allOf", "anyOf", "oneOf") if key in node):
            # A strict oneOf is left for llguidance to prove, and closing its options would make them look disjoint.
            own = _Closing.NONE if key == "oneOf" and overlapping and self.strict else joined
            out[key] = [self._rewrite(each, place, depth + 1, own, entered) for each in self._list(node, key, place)]
        if "oneOf" in node and not (overlapping and self.strict):
            if overlapping:
                self.give_up("oneOf", place, " beyond what anyOf says")
            options = {"anyOf": out.pop("oneOf")}
            out |= {"allOf": [*out.get("allOf", []), options]} if "anyOf" in out else options
        if "$ref" in node:
            out["$ref"] = self._definition(node["$ref"], place, depth, joined, entered)
        return out

    def _scalar_keywords(self, node: Json, place: str) -> Json:
        out: Json = {key: node[key] for key in ("type", "pattern", "multipleOf") if key in node}
        kinds = node.get("type", []) if isinstance(node.get("type", []), list) else [node["type"]]
        if unknown := [kind for kind in kinds if kind not in TYPES]:
            raise self.error("type", place, f"cannot be {unknown[0]!r:.40}")
        if "required" in node:
            out["required"] = [str(name) for name in self._list(node, "required", place)]
        if "enum" in node or "const" in node:
            listed = self._list(node, "enum", place) if "enum" in node else [node["const"]]
            out["enum"] = [each for each in listed if each == node.get("const", each)]
            if any(abs(number) > _LARGEST_EXACT for number in _numbers_in(out["enum"])):
                raise self.error(
                    "enum" if "enum" in node else "const", place, "has a number beyond 2^53, which would be rounded"
                )
        for key in (key for key in _COUNTS if key in node):
            if not _is_number(node[key]) or node[key] < 0 or node[key] % 1:
                raise self.error(key, place, f"must be a whole number, not {node[key]!r:.40}")
            if key.startswith("min") or node[key] < 2**31 - 1:  # No answer is that long.
                out[key] = int(node[key])
        for key in (key for key in _BOUNDS if key in node):
            out |= self._bound(node, key, place)
        if "format" in node and (not kinds or "string" in kinds):
            if node["format"] not in _FORMATS:
                self.give_up(f"format {node['format']!r:.40}", place)
            if (
                name := str(node["format"]).removesuffix("4") if node["format"] == "uuid4" else node["format"]
            ) in _FORMATS:
                out["format"] = name
        for key in _UNENFORCEABLE:
            if key in node and node[key] not in _RULES_NOTHING_OUT.get(key, ()):
                self.give_up(key, place)
        return out

    def _bound(self, node: Json, key: str, place: str) -> Json:
        """A large bound is moved inwards to a number that llguidance holds exactly."""
        bound, outwards = node[key], _BOUNDS[key]
        if isinstance(bound, bool):  # This older form qualifies minimum or maximum.
            return {key: bound}
        if not _is_number(bound):
            raise self.error(key, place, f"must be a number, not {bound!r:.40}")
        if abs(bound) <= _LARGEST_EXACT:
            return {key: bound}
        if bound * outwards < 0:
            raise self.error(key, place, "is beyond 2^53, and would be rounded")
        if abs(bound) >= 1e308:
            return {}
        return {key: outwards * min(abs(int(bound)) // 4096 * 4096, _LARGEST_BOUND)}

    def _definition(self, given: Any, place: str, depth: int, closing: _Closing, entered: tuple[str, ...]) -> str:
        target = self._follow(given, place)
        if (reference := self._references.get((id(target), closing))) is None:
            self._references[id(target), closing] = reference = f"#/$defs/{len(self._references)}"
            deepest, self._deepest = self._deepest, depth
            self.definitions[reference] = self._rewrite(target, place, depth + 1, closing, (*entered, reference))
            self._heights[reference], self._deepest = self._deepest - depth, max(deepest, self._deepest)
        elif reference in entered:
            raise self.error("$ref", place, "runs in a circle with no value in between")
        self._visit(depth + self._heights.get(reference, 0))
        return reference

    def _follow(self, reference: Any, place: str) -> Any:
        document, _, fragment = str(reference).partition("#")
        node = self._named.get(document) if document else self._given
        if fragment and not fragment.startswith("/"):
            node = self._named.get(f"#{fragment}")
        for key in unquote(fragment).split("/")[1:]:
            children = {str(i): each for i, each in enumerate(node)} if isinstance(node, list) else node
            node = children.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
        if node is None:
            raise self.error("$ref", place, f"names {shown(reference)}, which is not in the schema")
        return node

    @cached_property
    def _named(self) -> dict[str, Json]:
        nodes = list(_objects_in(self._given))
        anchors = {f"#{node['$anchor']}": node for node in nodes if "$anchor" in node}
        return anchors | {str(node["$id"]): node for node in nodes if "$id" in node}

    def _members(self, node: Json, place: str) -> list[Json]:
        """Returns the node, and all the schemas that it joins to describe the same value."""
        members, unread = {}, [node]
        while unread:
            if isinstance(each := unread.pop(), dict) and id(each) not in members:
                self._visit(0)
                members[id(each)] = each
                unread += [self._follow(each["$ref"], place)] if "$ref" in each else []
                unread += [other for key in _JOINERS[1:] for other in reversed(self._list(each, key, place))]
        return list(members.values())

    def _are_disjoint(self, options: list[Any], place: str) -> bool:
        """Whether their types tell them apart, or the constants in a property that they all require."""
        nodes = [self._follow(o["$ref"], place) if isinstance(o, dict) and "$ref" in o else o for o in options]
        if not all(isinstance(node, dict) and isinstance(node.get("type"), str) for node in nodes):
            return len(nodes) == 1
        if len(kinds := {node["type"].replace("integer", "number") for node in nodes}) == len(nodes):
            return True

        def tag(node: Json, name: Any) -> str | None:
            schema = self._mapping(node, "properties", place).get(str(name))
            values = schema.get("enum", [schema.get("const")]) if isinstance(schema, dict) else None
            named = isinstance(values, list) and len(values) == 1 and name in self._list(node, "required", place)
            return values[0] if values and named and isinstance(values[0], str) else None

        names = self._list(nodes[0], "required", place)[:16] if kinds == {"object"} else []
        return any(len({tag(node, name) for node in nodes} - {None}) == len(nodes) for name in names)

    def _visit(self, depth: int) -> None:
        self._count, self._deepest = self._count + 1, max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise OptionError(f"{self.subject} is nested deeper than the limit of {MAX_DEPTH}, counting references")
        if self._count > MAX_SUBSCHEMAS:
            raise OptionError(f"{self.subject} has more than the limit of {MAX_SUBSCHEMAS:,} subschemas and references")

    def _list(self, node: Json, key: str, place: str) -> list[Any]:
        if not isinstance(value := node.get(key, []), list):
            raise self.error(key, place, f"must be a list, not {value!r:.40}")
        return value

    def _mapping(self, node: Json, key: str, place: str) -> Json:
        if not isinstance(value := node.get(key, {}), dict):
            raise self.error(key, place, f"must be an object, not {value!r:.40}")
        return value


def _of(place: str) -> str:
    return f" in the property {shown(place)}" if place else ""


def _asks_for_others(node: Json) -> bool:
    minimum = node.get("minProperties", 0)
    needs_more = _is_number(minimum) and minimum > len(node.get("properties", ()))
    return node.get("additionalProperties", False) is not False or "patternProperties" in node or needs_more


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _values_in(value: Any) -> Iterator[Any]:
    unread = [value]
    while unread:
        yield (value := unread.pop())
        unread += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _objects_in(value: Any) -> Iterator[Json]:
    return (each for each in _values_in(value) if isinstance(each, dict))


def _numbers_in(value: Any) -> Iterator[float]:
    return filter(_is_number, _values_in(value))
