"""Calls whose arguments are JSON: Hermes (Qwen 2.5, Qwen 3, SmolLM3), Llama 3 and Mistral."""

import json
import re

from tokenleap.chat.tool_formats.base import ParsedCall, SchemaFinder, ToolFormat
from tokenleap.engine.grammar_builder import GrammarBuilder
from tokenleap.engine.schemas.enforced import EnforcedSchema


class Hermes(ToolFormat):
    """<tool_call>{"name": NAME, "arguments": {...}}</tool_call>"""

    opener, closer, separator = "<tool_call>", "</tool_call>", "\n"
    untagged_openers = ('{"name"',)

    def parse(self, text: str, schemas: SchemaFinder) -> list[ParsedCall]:
        """Models also put a code fence inside the tags, or several calls, in a list or one after the other."""
        rest, values = text.removeprefix(self.opener).strip(), list[object]()
        if rest.startswith("```"):
            rest = rest.removeprefix("```").removeprefix("json").removesuffix("```").strip()
        while rest or not values:
            value, end = json.JSONDecoder(strict=False).raw_decode(rest)
            values += value if isinstance(value, list) and value else [value]
            rest = rest[end:].lstrip()
        return [_checked_call(value, needs_arguments=not text.startswith(self.opener)) for value in values]

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        return _json_between(builder, f'\n{{"name": "{name}", "arguments": ', parameters, "}\n</tool_call>")


class Llama(ToolFormat):
    """{"name": NAME, "parameters": {...}}"""

    opener, separator = '{"name"', None
    other_openers = ("<|python_tag|>", '{"type": "function"')

    def parse(self, text: str, schemas: SchemaFinder) -> list[ParsedCall]:
        return [_checked_call(json.loads(text.removeprefix("<|python_tag|>")), needs_arguments=True)]

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        return _json_between(builder, f': "{name}", "parameters": ', parameters, "}")


class MistralList(ToolFormat):
    """[TOOL_CALLS][{"name": NAME, "arguments": {...}}, ...]"""

    opener, separator = "[TOOL_CALLS]", None

    def parse(self, text: str, schemas: SchemaFinder) -> list[ParsedCall]:
        calls = json.loads(text.removeprefix(self.opener))
        if not isinstance(calls, list) or not calls:
            raise ValueError("not a list of calls")
        return [_checked_call(call) for call in calls]

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        return _json_between(builder, f'[{{"name": "{name}", "arguments": ', parameters, "}]")


class MistralNamed(ToolFormat):
    """[TOOL_CALLS]NAME[ARGS]{...}, with [CALL_ID]ID before [ARGS] if `with_ids`."""

    opener = "[TOOL_CALLS]"
    _HEAD = re.compile(r"\s*\[TOOL_CALLS\]\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")

    def __init__(self, with_ids: bool) -> None:
        self._with_ids = with_ids

    def parse(self, text: str, schemas: SchemaFinder) -> list[ParsedCall]:
        calls, at = [], 0
        while head := self._HEAD.match(text, at):
            arguments, at = json.JSONDecoder().raw_decode(text, head.end())
            calls.append(_checked_call({"name": head[1], "arguments": arguments}))
        if text[at:].strip():
            raise ValueError("not a call")
        return calls

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        call_id = f"{builder.literal('[CALL_ID]')} /[0-9A-Za-z]{{9}}/" if self._with_ids else ""
        return f"{builder.literal(name)} {call_id} {builder.literal('[ARGS]')} {builder.json(parameters)}"


def _json_between(builder: GrammarBuilder, before: str, parameters: EnforcedSchema, after: str) -> str:
    return f"{builder.literal(before)} {builder.json(parameters)} {builder.literal(after)}"


def _checked_call(value: object, *, needs_arguments: bool = False) -> ParsedCall:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", None if needs_arguments else {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if isinstance(arguments, dict):
            return ParsedCall(value["name"], arguments)
    raise ValueError("not a call")
