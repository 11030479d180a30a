"""What the formats whose arguments are not JSON have in common, in writing a grammar from a schema."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from tokenleap.engine.grammar_builder import GrammarBuilder
from tokenleap.engine.schemas.alternatives import Alternatives, property_schema
from tokenleap.engine.schemas.enforced import EnforcedSchema, Json, Subschema

ANY_KEY = r"/[A-Za-z0-9_$@.\-]+/"
IN_THIS_FORMAT = " in this model's format of tool calls"


class Member(NamedTuple):
    name: str
    schema: Subschema
    required: bool


class BareValues:
    """`keys` matches the names of properties that the format can write."""

    keys: re.Pattern[str]

    def __init__(self, builder: GrammarBuilder, schema: EnforcedSchema) -> None:
        self.builder, self.schema, self.alternatives = builder, schema, Alternatives(schema)

    def give_up(self, option: Json, keywords: Iterable[str], place: str) -> None:
        for keyword in keywords:
            if option.get(keyword) or (keyword == "maxProperties" and keyword in option):
                self.schema.give_up(keyword, place, IN_THIS_FORMAT)

    def members(self, option: Json, place: str) -> list[Member]:
        self.give_up(option, ("patternProperties", "minProperties", "maxProperties"), place)
        required = dict.fromkeys(option.get("required", ()))
        members = [
            Member(n, property_schema(option, n), n in required) for n in option.get("properties", {}) | required
        ]
        for member in members:
            self.check_key(member.name)
        return [each for each in members if each.required or self.alternatives.of(each.schema, each.name)]

    def others(self, option: Json) -> Subschema | None:
        """For an object that lists no property: the schema of those that it may have."""
        others: Subschema = option.get("additionalProperties", True)
        listed = option.get("properties") or option.get("required") or "patternProperties" in option
        return None if listed or not self.alternatives.of(others) else others

    def arguments(self) -> str:
        """The rule for a call's arguments, in a format that writes them unlike the objects inside them."""
        options = [option for option in self.alternatives.of(self.schema.root) if option["type"] == "object"]
        return self.builder.rule(self.either([self.object_members(option) for option in options], ""))

    def object_members(self, option: Json) -> str:
        raise NotImplementedError

    def joined(self, members: list[tuple[str, bool]], separator: str) -> str:
        """Each member is a rule, and whether it is required."""
        # The members from here on have two rules: `first` if none came before, and `later` if a separator is needed.
        builder, first, later = self.builder, '""', '""'
        for rule, required in reversed(members):
            member, after_another = f"{rule} {later}", f"{builder.literal(separator)} {rule} {later}"
            first = builder.rule(member if required else f"{member} | {first}")
            later = builder.rule(after_another if required else f"{after_another} | {later}")
        return first

    def check_key(self, name: str) -> None:
        if not self.keys.fullmatch(name):
            raise self.schema.error("the name", name, f"cannot be written{IN_THIS_FORMAT}")

    def words(self, option: Json, closer: str, place: str) -> list[str]:
        """The strings of an `enum`."""
        self.give_up(option, ("pattern", "format"), place)
        words: list[str] = self.alternatives.constants(option)
        if any(closer in word for word in words):
            raise self.schema.error("enum", place, f"has {closer}, which cannot be written{IN_THIS_FORMAT}")
        return words

    def text(self, option: Json, place: str) -> str | None:
        """A regular expression for a string that has no quotes or escapes. None if its lengths allow none."""
        self.give_up(option, ("pattern", "format"), place)
        minimum, maximum = option.get("minLength", 0), option.get("maxLength", "")
        return None if maximum != "" and maximum < minimum else f"/(?s:.{{{minimum},{maximum}}})/"

    def either(self, options: list[str], place: str) -> str:
        if not options:
            raise self.schema.error("the schema", place, "allows no value")
        return " | ".join(dict.fromkeys(options))
