"""Prompts, grammars and the output parser, with no server."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.dialects import CALLS, FAMILIES, TOOLS, Speaker, before_call, calls_text, reasoning_text, stand_in_template

from tokenleap import Engine, OptionError, PromptError
from tokenleap.chat.forms import parser_for
from tokenleap.chat.messages import tool_call_entry
from tokenleap.chat.preparation import prepare
from tokenleap.chat.requests import AnswerOptions, ChatRequest
from tokenleap.chat.tool_formats.detection import detect_tool_support
from tokenleap.chat.tools import Tool, ToolSet
from tokenleap.checkpoints.reasoning import reasoning_after


@pytest.fixture(params=FAMILIES, scope="module")
def family(request):
    return FAMILIES[request.param]


def test_a_forced_call_from_messages_to_parsed_output(target):
    engine = Engine(target, "none", threads=1)
    Speaker(engine).script = "I would rather not."
    core = engine._core
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [tool_call_entry("1", "now", {})]},
        {"role": "tool", "content": "Noon"},
    ]
    unchanged = copy.deepcopy(messages)
    lamp = Tool("lamp", parameters={"properties": {"on": {"const": True}}, "required": ["on"]})
    options = AnswerOptions(99, {"temperature": 0})
    prepared = prepare(core.model, ChatRequest(messages, options, ToolSet([Tool("now"), lamp], forced="lamp")))
    assert messages == unchanged
    (answer,) = prepared.answers()
    assert '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>' in target.tokenizer.decode(
        answer.request.tokens
    )

    core.add(core.job(prepared.requests))
    events = []
    while core.busy:
        events += [event for _, update in core.step() for event in answer.add(update)]
    assert [(event.kind, event.text) for event in events] == [("start", ""), ("text", '{"on": true}'), ("end", "")]
    assert ([call.name for call in answer.calls], answer.finish_reason) == (["lamp"], "tool_calls")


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
        prepare(Engine(target, "none", threads=1)._core.model, ChatRequest([]))


def split(family, pieces, tools):
    source = stand_in_template(family)
    tool_set = ToolSet([Tool(**tool["function"]) for tool in tools])
    parser = parser_for(reasoning_after(source, family.opening), tool_set, detect_tool_support(source).format)
    parsed = [each for piece in pieces for each in parser.push(piece, last=False)] + parser.push("", last=True)
    reasoning, content = (
        "".join(each.text for each in parsed if each.kind == kind) for kind in ("reasoning", "content")
    )
    return reasoning, content, [(each.call.name, each.call.arguments) for each in parsed if each.call]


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
    text = reasoning_text(family) + before_call(family, "So:\n") + text
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert split(family, pieces, tools) == ("Let me see." if family.thought else "", "So:", calls)


@pytest.mark.slow
@given(data=st.data())
def test_damaged_calls_never_raise_nor_depend_on_the_cutting(family, data):
    whole = reasoning_text(family) + calls_text(family, CALLS)[1]
    places = st.integers(0, len(whole))
    scraps = st.just(whole) | st.builds(lambda a, b: whole[a:b], places, places) | TRICKY
    pieces = data.draw(st.lists(scraps, max_size=6))
    text = "".join(pieces)
    result = split(family, [text], TOOLS)
    assert split(family, pieces, TOOLS) == split(family, text, TOOLS) == result
    assert not [marker for marker in family.special.split() if marker[-1] in ">]" and marker in result[1]]


def tool(name, **parameters):
    return {"function": {"name": name, "parameters": parameters}}


SHIP = tool(
    "ship", anyOf=[{"properties": {"postcode": {"type": "string"}}}, {"properties": {"locker": {"type": "integer"}}}]
)
FIND = tool("find", properties={"query": {"type": ["string", "null"]}, "tags": {"type": "array"}})
NOW, CALL_NOW = tool("now"), ("now", {})
QWEN, HERMES = FAMILIES["qwen3.5"]._replace(thought="", opening=""), FAMILIES["qwen3"]
LFM, MINICPM, GPT_OSS = FAMILIES["lfm2"], FAMILIES["minicpm5"]._replace(opening=""), FAMILIES["gpt-oss"]
GEMMA, LLAMA, GRANITE, GLM = (FAMILIES[name] for name in ("gemma4", "llama3", "granite3", "glm4.6"))
GLM_END = "</arg_value></tool_call>"
FIND_A = ("find", {"query": "a"})
SHIPPED = "<function=ship>\n<parameter=postcode>\n12345\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("dialect", "text", "content", "calls"),
    [
        (QWEN, f"<tool_call>\n{SHIPPED}\n</tool_call>", "", [("ship", {"postcode": "12345"})]),
        (QWEN, QWEN.call("ship", {"locker": 12345}), "", [("ship", {"locker": 12345})]),
        (QWEN, f"So:\n{SHIPPED}\n</tool_call>", "So:", [("ship", {"postcode": "12345"})]),
        (QWEN, f"<tool_call>\n{SHIPPED}", "", [("ship", {"postcode": "12345"})]),
        (QWEN, "<tool_call><function=now></function><function=now></function></tool_call>", "", [CALL_NOW] * 2),
        (QWEN, QWEN.call("find", {"query": '"exact phrase"'}), "", [("find", {"query": '"exact phrase"'})]),
        (QWEN, QWEN.call("find", {"query": None}), "", [("find", {"query": None})]),
        (QWEN, QWEN.call("find", {"tags": ["</parameter>"]}), "", [("find", {"tags": ["</parameter>"]})]),
        (HERMES, '<tool_call>{"name": "now"}', "", [CALL_NOW]),
        (HERMES, '<think>Hm.</think> {"name": "now", "arguments": {}}', "", [CALL_NOW]),
        (HERMES, '{"name": "now"}', '{"name": "now"}', []),
        (HERMES, 'Like {"name": "now", "arguments": {}}', 'Like {"name": "now", "arguments": {}}', []),
        (HERMES, '<tool_call>\n```json\n{"name": "now"}\n```\n</tool_call>', "", [CALL_NOW]),
        (HERMES, '<tool_call>[{"name": "now"}, {"name": "now"}]</tool_call>', "", [CALL_NOW] * 2),
        (HERMES, '<tool_call>{"name": "now"}\n{"name": "now"}</tool_call>', "", [CALL_NOW] * 2),
        (
            HERMES,
            '<tool_call>{oops</tool_call><tool_call>{"name": "now"}</tool_call>',
            "{oops",
            [CALL_NOW],
        ),
        (HERMES, '<think>Hm.<tool_call>{"name": "now"}</tool_call>', "", [CALL_NOW]),
        (HERMES, '<think>Or <tool_call>{"name": "now"}</tool_call>?</think>No.', "No.", []),
        (
            LFM,
            r"<|tool_call_start|>[find(query = 'it\'s \d \x41 f(a=1)', tags=[True, null, {'k': -1e+2},]), now()]",
            "",
            [("find", {"query": r"it's \d A f(a=1)", "tags": [True, None, {"k": -100}]}), CALL_NOW],
        ),
        (LFM, "<|tool_call_start|>[find('a')]<|tool_call_end|>", "[find('a')]", []),
        (MINICPM, MINICPM.call("find", {"query": "a</param>\n"}), "", [("find", {"query": "a</param>\n"})]),
        (
            MINICPM,
            """<function name="find"><param name="tags">['a', None]</param></function>""",
            "",
            [("find", {"tags": ["a", None]})],
        ),
        (FAMILIES["phi4"], '[{"name": "now", "arguments": {}}]', "", [CALL_NOW]),
        (FAMILIES["granite3"], '<tool_call>[{"name": "now"}]', "", [CALL_NOW]),
        (GPT_OSS, " to=functions.now<|channel|>commentary json<|message|>{}", "", [CALL_NOW]),
        (GPT_OSS, "<|channel|>analysis to=functions.now code<|message|>{}", "", [CALL_NOW]),
        (GPT_OSS, "<|channel|>final <|constrain|>JSON<|message|>{}", "{}", []),
        (GPT_OSS, before_call(GPT_OSS, "One.") + "<|channel|>final<|message|>Two.", "One.\n\nTwo.", []),
        (GPT_OSS, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fin", "", []),
        (GPT_OSS, "No header.", "No header.", []),
        (GPT_OSS, "<|channel|>commentary to=assistant<|message|>Hello.", "Hello.", []),
        (GPT_OSS, GPT_OSS.call("browse", {"url": "a"}), '{"url": "a"}', []),
        (GPT_OSS, "<|channel|>analysis<|message|>Hm.<|start|>assistant<|channel|>final<|message|>Yes.", "Yes.", []),
        (GPT_OSS, GPT_OSS.call("find", {"query": "<|end|>"}), "", [("find", {"query": "<|end|>"})]),
        (QWEN, QWEN.call(*FIND_A).replace("</parameter>", "") + QWEN.call(*FIND_A), "", [FIND_A] * 2),
        (QWEN, QWEN.call(*FIND_A).replace("</parameter>\n", "") + "\n" + QWEN.call("now", {}), "", [FIND_A, CALL_NOW]),
        (QWEN, QWEN.call(*FIND_A).replace("</parameter>\n", ""), "", [FIND_A]),
        (
            QWEN,
            QWEN.call("find", {"query": "a", "tags": [1]}).replace("</parameter>\n", "", 1),
            "",
            [("find", {"query": "a", "tags": [1]})],
        ),
        (GLM, GLM.call(*FIND_A).replace("</arg_value>", "") + GLM.call(*FIND_A), "", [FIND_A] * 2),
        (GLM, GLM.call("find", {"tags": [GLM_END]}), "", [("find", {"tags": [GLM_END]})]),
        (MINICPM, MINICPM.call(*FIND_A).replace("</param>", "") + MINICPM.call(*FIND_A), "", [FIND_A] * 2),
        (HERMES, HERMES.call(*FIND_A).replace("</tool_call>", "") + HERMES.call(*FIND_A), "", [FIND_A] * 2),
        (GEMMA, '<|tool_call>call:now{style:{"ink": "blue"}}<tool_call|>', "", [("now", {"style": {"ink": "blue"}})]),
        (
            GEMMA,
            "<|tool_call>call:now{'ink': 'b, c:', a:['d']}<tool_call|>",
            "",
            [("now", {"ink": "b, c:", "a": ["d"]})],
        ),
        (GEMMA, '<|tool_call>call:find{<|"|>query<|"|>:<|"|>a<|"|>}<tool_call|>', "", [FIND_A]),
        (GEMMA, "Paris.<channel|>", "Paris.", []),
        (GEMMA, "One.\n<|channel>thought\nHm.<channel|>Two.<|channel>", "One.\nTwo.", []),
        (LLAMA, f"{LLAMA.call(*FIND_A)}; {LLAMA.call(*CALL_NOW)}", "", [FIND_A, CALL_NOW]),
        (LLAMA, f"<|python_tag|>{LLAMA.call(*FIND_A)}\n<|python_tag|>{LLAMA.call(*CALL_NOW)}", "", [FIND_A, CALL_NOW]),
        (LLAMA, 'A cat: {"name": "Tom", "parameters": {}}', 'A cat: {"name": "Tom", "parameters": {}}', []),
        (
            LFM,
            "<|tool_call_start|>[find(query='the dogs' f(x), it's')]",
            "",
            [("find", {"query": "the dogs' f(x), it's"})],
        ),
        (LFM, "<|tool_call_start|>[]<|tool_call_end|> Four.", "Four.", []),
        (GRANITE, "<|tool_call|>[]\n\nFour.", "Four.", []),
        (GRANITE, GRANITE.call(*FIND_A) + " Wait.", "Wait.", [FIND_A]),
        (GRANITE, GRANITE.call(*FIND_A)[:-1] + ', {"name": "no', '{"name": "no', [FIND_A]),
        (HERMES, "So.\n" + HERMES.call("add", {"a": 1}), 'So.\n{"name": "add", "arguments": {"a": 1}}', []),
        (HERMES, HERMES.call(*FIND_A)[:-9], "", [FIND_A]),
        (HERMES, "Done.</tool_call></think>\n<tool_c", "Done.", []),
        (HERMES, "Use `<tool_call>`, or <think> and </think>.", "Use `<tool_call>`, or <think> and </think>.", []),
        (
            HERMES._replace(marks="<think></think> <response></response>"),
            "<think>Hm.</think>\n<response> 1 < 2 </response>",
            "1 < 2",
            [],
        ),
    ],
)
def test_a_call_that_was_plainly_made_is_returned(dialect, text, content, calls):
    for pieces in ([text], text):
        assert split(dialect, pieces, [SHIP, FIND, NOW])[1:] == (content, calls)


def test_a_strict_tools_call_that_slips_past_the_grammar_is_still_checked():
    strict = {"function": SHIP["function"] | {"strict": True}}
    text = "<function=ship>\n<parameter=locker>\nseven\n</parameter>\n</function>"
    assert split(QWEN, [text], [strict])[1:] == ('{"name": "ship", "arguments": {"locker": "seven"}}', [])
    assert split(QWEN, [text], [SHIP])[2] == [("ship", {"locker": "seven"})]
