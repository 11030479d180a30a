"""Prompts, grammars and the output parser, with no server."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.dialects import CALLS, FAMILIES, TOOLS, Speaker, calls_text, reasoning_text, stand_in_template

from tokenleap import Engine, OptionError, PromptError, Sampling
from tokenleap.chat.messages import tool_call_entry
from tokenleap.chat.parser import OutputParser
from tokenleap.chat.prompt import encode_chat
from tokenleap.chat.tool_formats.detection import detect_tool_support
from tokenleap.chat.tools import Tool, ToolSet
from tokenleap.checkpoints.reasoning import reasoning_after
from tokenleap.engine.batch import Batch
from tokenleap.engine.engine import parts_of


@pytest.fixture(params=FAMILIES, scope="module")
def family(request):
    return FAMILIES[request.param]


def test_a_forced_call_from_messages_to_parsed_output(target):
    engine = Engine(target, "none", threads=1)
    Speaker(engine).script = "I would rather not."
    processor, loop = parts_of(engine)
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [tool_call_entry("1", "now", {})]},
        {"role": "tool", "content": "Noon"},
    ]
    unchanged = copy.deepcopy(messages)
    lamp = Tool("lamp", parameters={"properties": {"on": {"const": True}}, "required": ["on"]})
    chat = encode_chat(processor, messages, ToolSet([Tool("now"), lamp], forced="lamp"))
    assert messages == unchanged
    assert '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>' in target.tokenizer.decode(chat.encoded.tokens)

    request = processor.request(chat.encoded, 99, Sampling(temperature=0), None, grammar=chat.grammar())
    batch = Batch(loop, 1)
    batch.waiting.append(request)
    while batch:
        batch.step()
    delta = chat.new_parser().push(request.take_step().text, last=True)
    assert (delta.content, [call[1:] for call in delta.tool_calls]) == ("", [("lamp", '{"on": true}')])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tool("f", parameters={"type": "array"}), "must describe an object"),
        (lambda: ToolSet([Tool("f"), Tool("f")]), "must be unique"),
        (lambda: ToolSet([Tool('f"')]), "letters, digits"),
        (lambda: ToolSet([Tool("f")], forced="g"), "not among the tools"),
        (lambda: ToolSet(required=True), "no tools"),
    ],
)
def test_bad_tools_are_named(make, message):
    with pytest.raises(OptionError, match=message):
        make()


def test_an_empty_conversation_is_refused(target):
    with pytest.raises(PromptError, match="no messages"):
        encode_chat(parts_of(Engine(target, "none", threads=1))[0], [], ToolSet([Tool("f")]))


def split(family, pieces, tools):
    source = stand_in_template(family)
    tool_set = ToolSet([Tool(**tool["function"]) for tool in tools])
    parser = OutputParser(reasoning_after(source, family.opening), tool_set, detect_tool_support(source).format)
    deltas = [parser.push(piece, last=False) for piece in pieces] + [parser.push("", last=True)]
    calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.tool_calls]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


TRICKY = st.lists(st.sampled_from([*'a7 \n"\\{}[],:<>é', "None", "true", "</tool_call>", "[TOOL_CALLS]"])).map("".join)
KEYS = st.text("abc_", min_size=1, max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3), size=st.integers(1, 9))
def test_any_arguments_survive_any_cutting(family, arguments, size):
    properties = {key: {"type": "string"} if isinstance(value, str) else {} for key, value in arguments.items()}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]
    calls, text = calls_text(family, [("f", arguments)] * 2)
    text = f"{reasoning_text(family)}So:\n{text}"
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert split(family, pieces, tools) == ("Let me see." if family.thought else "", "So:", calls)


@given(data=st.data())
def test_damaged_calls_never_raise_nor_depend_on_the_cutting(family, data):
    whole = reasoning_text(family) + calls_text(family, CALLS)[1]
    places = st.integers(0, len(whole))
    scraps = st.just(whole) | st.builds(lambda a, b: whole[a:b], places, places) | TRICKY
    pieces = data.draw(st.lists(scraps, max_size=6))
    text = "".join(pieces)
    result = split(family, [text], TOOLS)
    assert split(family, pieces, TOOLS) == split(family, text, TOOLS) == result
    if not result[2] and not family.thought:
        assert result[1] == text
