"""Calls whose arguments are JSON: Hermes (Qwen, SmolLM3), Llama 3, Mistral, Granite 3, Phi-4 and gpt-oss."""

import json
import re
from collections.abc import Sequence

from tokenleap.chat.tool_formats.base import CallList, ParsedCall, SchemaFinder, ToolFormat, checked_call
from tokenleap.checkpoints import harmony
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
        return [checked_call(value, needs_arguments=not text.startswith(self.opener)) for value in values]

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        return _json_between(builder, f'\n{{"name": "{name}", "arguments": ', parameters, "}\n</tool_call>")

    def write(self, calls: Sequence[ParsedCall]) -> str:
        return "\n".join(
            f"<tool_call>\n{json.dumps(call._asdict(), ensure_ascii=False)}\n</tool_call>" for call in calls
        )


class Llama(ToolFormat):
    """{"name": NAME, "parameters": {...}}"""

    opener, separator = '{"name"', None
    other_openers = ("<|python_tag|>", '{"type": "function"')

    def parse(self, text: str, schemas: SchemaFinder) -> list[ParsedCall]:
        return [checked_call(json.loads(text.removeprefix("<|python_tag|>")), needs_arguments=True)]

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        return _json_between(builder, f': "{name}", "parameters": ', parameters, "}")


class _JsonList(CallList):
    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        return _json_between(builder, f'{{"name": "{name}", "arguments": ', parameters, "}")


class MistralList(_JsonList):
    """[TOOL_CALLS][{"name": NAME, "arguments": {...}}, ...]"""

    opener = "[TOOL_CALLS]"

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        head = builder.literal(f'{{"name": "{name}", "arguments": ')
        return f'{head} {builder.json(parameters)} /(, "id": "[0-9A-Za-z]{{9}}")?\\}}/'


class GraniteList(_JsonList):
    """<|tool_call|>[{"name": NAME, "arguments": {...}}, ...]"""

    opener, other_openers = "<|tool_call|>", ("<tool_call>",)


class PhiList(_JsonList):
    """<|tool_call|>[{"name": NAME, "arguments": {...}}, ...]<|/tool_call|>"""

    opener, closer, untagged_openers = "<|tool_call|>", "<|/tool_call|>", ('[{"name"',)


class Harmony(ToolFormat):
    """A message whose header has to=functions.NAME, before or after its channel, and whose body is the arguments."""

    opener, separator = "", None  # the header begins as any other does, so `HarmonyParser` finds the calls
    _RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.\-]+)")

    def parse(self, text: str, schemas: SchemaFinder) -> list[ParsedCall]:
        header, _, body = text.partition("<|message|>")
        if not (recipient := self._RECIPIENT.search(header)):
            raise ValueError("not a call")
        return [checked_call({"name": recipient[1], "arguments": json.loads(body, strict=False)})]

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        recipient, channel = f" to=functions.{name}", "<|channel|>commentary"
        headers = (f"{channel}{recipient} <|constrain|>json<|message|>", f"{recipient}{channel} json<|message|>")
        return f"{builder.either(map(builder.literal, headers))} {builder.json(parameters)}"

    def text_then_opener(self, builder: GrammarBuilder) -> str:
        return f"({builder.literal('<|channel|>commentary<|message|>')} {builder.until(harmony.NEXT)})?"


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
            calls.append(checked_call({"name": head[1], "arguments": arguments}))
        if text[at:].strip():
            raise ValueError("not a call")
        return calls

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        call_id = f"{builder.literal('[CALL_ID]')} /[0-9A-Za-z]{{9}}/" if self._with_ids else ""
        return f"{builder.literal(name)} {call_id} {builder.literal('[ARGS]')} {builder.json(parameters)}"


def _json_between(builder: GrammarBuilder, before: str, parameters: EnforcedSchema, after: str) -> str:
    return f"{builder.literal(before)} {builder.json(parameters)} {builder.literal(after)}"
