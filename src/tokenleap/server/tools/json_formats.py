"""Calls whose arguments are JSON: Qwen 2.5 and 3, Llama 3, Mistral."""

import json
import re

from tokenleap.engine.grammar_builder import GrammarBuilder
from tokenleap.server.tools.format import Call, Format, Schema, Tools


class Hermes(Format):
    opener, closer, separator = "<tool_call>", "</tool_call>", "\n"

    def read(self, text: str, tools: Tools) -> list[Call]:
        return [_call(json.loads(text.removeprefix(self.opener)))]

    def rule(self, builder: GrammarBuilder, name: str, parameters: Schema) -> str:
        return _around(builder, f'\n{{"name": "{name}", "arguments": ', parameters, "}\n</tool_call>")


class Llama(Format):
    opener, separator = '{"name"', None
    other_openers = ("<|python_tag|>", '{"type": "function"')

    def read(self, text: str, tools: Tools) -> list[Call]:
        return [_call(json.loads(text.removeprefix("<|python_tag|>")), needs_arguments=True)]

    def rule(self, builder: GrammarBuilder, name: str, parameters: Schema) -> str:
        return _around(builder, f': "{name}", "parameters": ', parameters, "}")


class MistralList(Format):
    opener, separator = "[TOOL_CALLS]", None

    def read(self, text: str, tools: Tools) -> list[Call]:
        calls = json.loads(text.removeprefix(self.opener))
        if not isinstance(calls, list) or not calls:
            raise ValueError("not a list of calls")
        return [_call(call) for call in calls]

    def rule(self, builder: GrammarBuilder, name: str, parameters: Schema) -> str:
        return _around(builder, f'[{{"name": "{name}", "arguments": ', parameters, "}]")


class MistralNamed(Format):
    opener = "[TOOL_CALLS]"
    _HEAD = re.compile(r"\s*\[TOOL_CALLS\]\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")

    def __init__(self, with_ids: bool) -> None:
        self._with_ids = with_ids

    def read(self, text: str, tools: Tools) -> list[Call]:
        calls, at = [], 0
        while head := self._HEAD.match(text, at):
            arguments, at = json.JSONDecoder().raw_decode(text, head.end())
            calls.append(_call({"name": head[1], "arguments": arguments}))
        if text[at:].strip():
            raise ValueError("not a call")
        return calls

    def rule(self, builder: GrammarBuilder, name: str, parameters: Schema) -> str:
        call_id = f"{builder.literal('[CALL_ID]')} /[0-9A-Za-z]{{9}}/" if self._with_ids else ""
        return f"{builder.literal(name)} {call_id} {builder.literal('[ARGS]')} {builder.json(parameters)}"


def _around(builder: GrammarBuilder, before: str, parameters: Schema, after: str) -> str:
    return f"{builder.literal(before)} {builder.json(parameters)} {builder.literal(after)}"


def _call(value: object, *, needs_arguments: bool = False) -> Call:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", None if needs_arguments else {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if isinstance(arguments, dict):
            return Call(value["name"], arguments)
    raise ValueError("not a call")
