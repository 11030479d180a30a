"""The body of a request to the Responses API."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from tokenleap.chat.answer import Answer
from tokenleap.chat.messages import assistant_message, tool_call_entry
from tokenleap.chat.requests import ChatRequest
from tokenleap.chat.tools import NO_TOOLS, ToolSet
from tokenleap.server.errors import ApiError
from tokenleap.server.openai.completion_bodies import ReasoningSettings, as_type
from tokenleap.server.openai.response_writer import CalledAs, ResponseWriter, response_of_item
from tokenleap.server.protocol import Item, Json, Served, Settings, Text, Writer
from tokenleap.server.sampling_fields import SampledBody
from tokenleap.server.store import Stored
from tokenleap.server.tool_fields import MAX_TOOLS, Function, earlier_arguments, read_tools

_MAX_REFERENCES = 512  # each is a few bytes, and stands for a whole item
_FREE_FORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputItem(Item):
    """Its `type` says which fields count. Items of hosted tools are passed over."""

    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: Text = ""


class ResponseTool(Function):
    """A function, a free-form (`custom`) tool, or a `namespace` of those. Other types are hosted, and passed over."""

    type: str = "function"
    format: Json = {}
    tools: list["ResponseTool"] = Field(default=[], max_length=MAX_TOOLS)

    def function(self, name: str) -> Function:
        """A free-form tool is a function of one string. Its grammar is shown to the model, and not enforced."""
        if self.type == "function":
            return self.model_copy(update={"name": name})
        grammar = (
            f"\n\nThe input must fit this grammar:\n{self.format['definition']}" if "definition" in self.format else ""
        )
        return Function(name=name, description=self.description + grammar, parameters=_FREE_FORM, strict=True)


class ToolChoice(Item):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[ResponseTool] = []


class TextFormat(Settings):
    harmless: ClassVar[tuple[str, ...]] = ("name", "description")
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field(default={"type": "object"}, alias="schema")
    strict: bool = False


class TextSettings(Settings):
    neutral: ClassVar[Json] = {"verbosity": "medium"}
    format: TextFormat = TextFormat()


def _items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponseBody(SampledBody):
    harmless: ClassVar[tuple[str, ...]] = (*SampledBody.harmless, "stream_options")
    neutral: ClassVar[Json] = {"truncation": "disabled", "background": False, "top_logprobs": 0}
    refused: ClassVar[tuple[str, ...]] = (
        *SampledBody.refused,
        "background",
        "conversation",
        "prompt",
        "response_format",
    )

    input: Annotated[list[InputItem], BeforeValidator(_items, str | list[InputItem])] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Json = {}
    include: list[str] = []
    tools: list[ResponseTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_type, str | ToolChoice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning: ReasoningSettings = ReasoningSettings()
    text: TextSettings = TextSettings()
    _history: list[InputItem] = PrivateAttr([])

    def ignored(self, path: str = "") -> Iterator[str]:
        yield from super().ignored(path)
        yield from (f"include.{each:.64}" for each in self.include if each != "reasoning.encrypted_content")
        for _, tool, _ in self._offered:
            if tool.type not in ("function", "custom"):
                yield f"tools.{tool.type:.64}"
            elif "definition" in tool.format:
                yield f"tools.{tool.name:.64}.format"

    def request(self, served: Served) -> ChatRequest:
        earlier: list[InputItem] = []
        if self.previous_response_id:
            stored = _stored(served, self.previous_response_id, "previous_response_id")
            earlier = [InputItem.model_validate(item) for item in stored.history]
        if sum(map(_is_reference, self.input)) > _MAX_REFERENCES:
            raise ApiError(f"input has more than the limit of {_MAX_REFERENCES} references; send the items", "input")
        self._history = earlier + [_referred(served, item.id) if _is_reference(item) else item for item in self.input]
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        form = self.text.format
        options = self.options(schema=None if form.type == "text" else form.json_schema, strict_schema=form.strict)
        messages = [*opening, *_messages(self._history)]
        return ChatRequest(messages, options, self._tool_set(), self.reasoning.think, effort=self.reasoning.effort)

    def writer(self, answers: Sequence[Answer], served: Served) -> Writer:
        choice = self.tool_choice
        names = ("instructions", "metadata", "parallel_tool_calls", "previous_response_id", "temperature", "top_p")
        settings = {name: getattr(self, name) for name in names} | {
            "max_output_tokens": self.max_tokens,
            "tool_choice": choice.type if choice.type in ("none", "auto", "required") else _as_given(choice),
            "tools": [
                _as_given(tool) | {"type": tool.type} for tool in self.tools if tool.type in ("function", "custom")
            ],
        }
        history = [item.model_dump(exclude_defaults=True) for item in self._history] if self.store else None
        return ResponseWriter(
            answers, served, settings, {called.full_name: called for _, _, called in self._offered}, history
        )

    @cached_property
    def _offered(self) -> list[tuple[str, ResponseTool, CalledAs]]:
        """With the paths of the tools, and the namespaces opened."""
        offered = []
        for index, tool in enumerate(self.tools):
            members = tool.tools if tool.type == "namespace" else [tool]
            for each in members:
                called = CalledAs(each.name, "" if each is tool else tool.name, each.type == "custom")
                offered.append((f"tools[{index}]", each, called))
        return offered

    def _tool_set(self) -> ToolSet:
        own = [(path, tool, called) for path, tool, called in self._offered if tool.type in ("function", "custom")]
        tools = read_tools((path, tool.function(called.full_name)) for path, tool, called in own)
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if choice.type in ("function", "custom"):
            return ToolSet(tools, forced=choice.name)
        if choice.type == "allowed_tools":
            names = {tool.name for tool in choice.tools if tool.type in ("function", "custom")}
            return ToolSet(tools, choice.mode == "required", parallel=parallel, allowed=names)
        return NO_TOOLS if choice.type == "none" else ToolSet(tools, choice.type == "required", parallel=parallel)


def _as_given(item: Item) -> Json:
    return item.model_dump(exclude_unset=True)


def _is_reference(item: InputItem) -> bool:
    return item.type == "item_reference" or (item.type == "message" and item.role is None and bool(item.id))


def _stored(served: Served, response_id: str, param: str) -> Stored:
    if stored := served.store.get(response_id):
        return stored
    message = f"{param} names no response that the server still has; send the whole conversation"
    raise ApiError(message, param, code="previous_response_not_found")


def _referred(served: Served, item_id: str) -> InputItem:
    for item in _stored(served, response_of_item(item_id), "input").response["output"]:
        if item["id"] == item_id:
            return InputItem.model_validate(item)
    raise ApiError("input refers to an item that its response does not have", "input")


def _messages(items: Sequence[InputItem]) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, and make one message."""
    messages: list[Json] = []
    content, reasoning, calls = "", "", list[Json]()

    def end_turn() -> None:
        nonlocal content, reasoning, calls
        if content or reasoning or calls:
            messages.append(assistant_message(content, reasoning, calls))
        content, reasoning, calls = "", "", []

    for item in items:
        name = CalledAs(item.name, item.namespace, False).full_name
        if item.type == "reasoning":
            reasoning += item.content or item.summary
        elif item.type == "function_call":
            calls.append(tool_call_entry(item.call_id, name, earlier_arguments(item.arguments)))
        elif item.type == "custom_tool_call":
            calls.append(tool_call_entry(item.call_id, name, {"input": item.input}))
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            end_turn()
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
        elif item.type == "message" and item.role == "assistant":
            content += item.content
        elif item.type == "message":
            if item.role is None:
                raise ApiError("input has a message without a role", "input")
            end_turn()
            messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
    end_turn()
    return messages
