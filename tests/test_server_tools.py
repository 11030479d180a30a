"""Tool calls and reasoning in each family's format, from a scripted target to the official client."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.dialects import FAMILIES, Speaker, dressed, stand_in_template
from support.serving import HI, in_thread

from tokenleap import Engine, load_model
from tokenleap.checkpoints.reasoning import reasoning_after
from tokenleap.server.fields import Fields
from tokenleap.server.splitter import Splitter
from tokenleap.server.tools.templates import native_format
from tokenleap.server.tools.toolbox import read_toolbox

PEER = Path(os.environ.get("TOKENLEAP_PEER", "~/.cache/tokenleap-peer")).expanduser()
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12, "description": "Where"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How long"},
        "hours": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "description": "When"},
        "place": {"$ref": "#/$defs/place", "type": "object", "description": "Exactly where"},
        "unit": {"type": "string", "enum": ["C", "7"], "description": "Of what"},
    },
    "required": ["city", "days"],
    "$defs": {
        "place": {
            "type": "object",
            "properties": {"zip": {"enum": ["01", None]}},
            "required": ["zip"],
            "additionalProperties": False,
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecasts", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now", "description": "Tells the time"}},
]
CALLS = [
    ("weather", {"city": 'Zü"r\n{ich', "days": 3, "hours": [True, False], "place": {"zip": "01"}, "unit": "7"}),
    ("now", {}),
]


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    model = tiny.llama(vocab_size=tiny.VOCAB + 8, max_position_embeddings=8192, num_hidden_layers=1)
    return load_model(tiny.save_model(tmp_path_factory.mktemp("roomy"), model))


@contextmanager
def speaking(target):
    engine = Engine(target, "lookup", schedule="chain", max_draft=8, threads=1, batch=512)
    speaker = Speaker(engine)
    with in_thread(engine) as server:

        def chat(script, messages=HI, **options):
            speaker.script = script
            return server.chat(messages, **{"temperature": 0, "max_tokens": 600} | options).choices[0]

        yield chat


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def chat(roomy, family):
    with speaking(dressed(roomy, family, stand_in_template(family))) as chat:
        yield chat


def thought(family):
    return family.thought.format("Let me see.").removeprefix(family.opening)


def written(family, calls):
    """As many of the calls as the family can make at once, and their text."""
    calls = calls[:1] if family.between is None else calls
    return calls, (family.between or "").join(family.call(*call) for call in calls)


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


def reasoning_of(choice):
    return getattr(choice.message, "reasoning_content", None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mode", ["auto", "required", "strict"])
def test_reasoning_and_calls_are_split_from_the_answer(chat, family, mode, stream):
    calls, text = written(family, CALLS)
    content = "" if mode == "required" else "One moment."
    tools = [tool | {"function": tool["function"] | {"strict": mode == "strict"}} for tool in TOOLS]
    how = "required" if mode == "required" else "auto"
    choice = chat(thought(family) + content + text, tools=tools, tool_choice=how, stream=stream)
    assert (calls_of(choice), choice.message.content or "", choice.finish_reason) == (calls, content, "tool_calls")
    assert reasoning_of(choice) == ("Let me see." if family.thought else None)


def test_an_answer_need_not_call(chat, family):
    strict = [TOOLS[1] | {"function": TOOLS[1]["function"] | {"strict": True}}]
    for tools in (TOOLS, strict):
        choice = chat(thought(family) + "1 < 2, {so} [no] ", tools=tools, stream=True)
        assert (choice.message.content, calls_of(choice), choice.finish_reason) == ("1 < 2, {so} [no] ", [], "stop")


def test_a_schema_leaves_the_reasoning_free(chat, family):
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": [1]}}}
    choice = chat(thought(family) + "Prose.", response_format=wanted)
    assert (choice.message.content, reasoning_of(choice)) == ("[1]", "Let me see." if family.thought else None)


def test_a_call_that_is_cut_short_stays_text(chat, family):
    text = family.call(*CALLS[0])[:-20]
    choice = chat(thought(family) + text, tools=TOOLS)
    assert (choice.message.content, calls_of(choice)) == (text, [])


def test_one_call_at_most_if_asked(chat, family):
    choice = chat(thought(family) + written(family, CALLS)[1], tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(choice) == CALLS[:1]


def test_a_random_model_is_forced_into_a_valid_call(roomy, family):
    family = family._replace(thought="", opening="")
    with speaking(dressed(roomy, family, stand_in_template(family))) as chat:
        for seed in range(6):
            ((name, arguments),) = calls_of(chat(None, tools=TOOLS, tool_choice=TOOLS[0], temperature=3, seed=seed))
            assert name == "weather"
            jsonschema.validate(arguments, WEATHER)


def test_a_template_without_tools_is_taught_them(roomy):
    target = dressed(roomy, FAMILIES["qwen3"], tiny.TEMPLATE)
    prompts, encode = [], target.template.encode
    target.template.encode = lambda messages, **variables: prompts.append(messages) or encode(messages, **variables)
    calls, text = written(FAMILIES["qwen3"], CALLS)
    with speaking(target) as chat:
        first = chat(text, tools=TOOLS)
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in first.message.tool_calls]
        chat("Fine.", [*HI, first.message, *results], tools=TOOLS)
    assert calls_of(first) == calls
    system, _, asked, answered = prompts[-1]
    assert "Forecasts" in system["content"]
    assert (asked["content"], answered["role"], answered["content"].count("Sunny")) == (text, "user", 2)


@pytest.mark.parametrize(
    ("family_name", "file"), [(name, file) for name in FAMILIES for file in FAMILIES[name].real_templates.split()]
)
def test_what_a_real_template_writes_is_read_back_and_can_be_forced(roomy, family_name, file):
    path, family = PEER / "src/models/templates" / f"{file}.jinja", FAMILIES[family_name]
    if not path.exists():
        pytest.skip("needs llama.cpp's sources in $TOKENLEAP_PEER/src")
    target = dressed(roomy, family, path.read_text())
    calls = written(family, CALLS)[0]
    made = [{"id": f"abcdefgh{i}", "function": {"name": n, "arguments": a}} for i, (n, a) in enumerate(calls)]
    said = {"role": "assistant", "content": "", "tool_calls": made, "reasoning_content": "Let me see."}
    tools = [TOOLS[0], TOOLS[1] | {"function": TOOLS[1]["function"] | {"parameters": {"properties": {}}}}]
    prompt = target.template.render(HI, tools=tools, enable_thinking=True)
    whole = target.template.render([*HI, said], tools=tools, enable_thinking=True, add_generation_prompt=False)
    assert whole.startswith(prompt)
    script = whole[len(prompt) :]
    for end in ("<|im_end|>", "<|eot_id|>", "<|tool_response>"):
        script = script.partition(end)[0]

    with speaking(target) as chat:
        for how in ("auto", "required"):
            choice = chat(script, tools=TOOLS, tool_choice=how, reasoning_effort="low")
            assert (calls_of(choice), (choice.message.content or "").strip()) == (calls, "")
            assert reasoning_of(choice) == ("Let me see." if "Let me see." in script else None)
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in choice.message.tool_calls]
        after = chat("Fine.", [*HI, choice.message, *results], tools=TOOLS, reasoning_effort="none")
        assert after.message.content == "Fine."


def split(family, pieces, tools):
    source = stand_in_template(family)
    toolbox = read_toolbox(Fields({"tools": tools}), native_format(source))
    splitter = Splitter(reasoning_after(source, family.opening), toolbox)
    parts = [splitter.push(piece, last=False) for piece in pieces] + [splitter.push("", last=True)]
    calls = [(name, json.loads(arguments)) for part in parts for name, arguments in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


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
    calls, text = written(family, [("f", arguments)] * 2)
    text = f"{thought(family)}So:\n{text}"
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert split(family, pieces, tools) == ("Let me see." if family.thought else "", "So:", calls)


@given(data=st.data())
def test_damaged_calls_never_raise_nor_depend_on_the_cutting(family, data):
    whole = thought(family) + written(family, CALLS)[1]
    places = st.integers(0, len(whole))
    scraps = st.just(whole) | st.builds(lambda a, b: whole[a:b], places, places) | TRICKY
    pieces = data.draw(st.lists(scraps, max_size=6))
    text = "".join(pieces)
    result = split(family, [text], TOOLS)
    assert split(family, pieces, TOOLS) == split(family, text, TOOLS) == result
    if not result[2] and not family.thought:
        assert result[1] == text
