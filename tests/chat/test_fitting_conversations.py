"""From a conversation to a prompt, on small templates that each have one trait of the published ones."""

import pickle

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from support import tiny

from tokenleap import OptionError, PromptError
from tokenleap.chat.fitting import fit
from tokenleap.chat.messages import assistant_message, checked_messages, tool_call_entry
from tokenleap.chat.requests import ChatRequest
from tokenleap.chat.tools import Tool, ToolSet
from tokenleap.checkpoints import harmony
from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.checkpoints.tokenizer import Tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TOOLS = ToolSet([Tool("f", "Finds.")])
# Each message becomes (role content calls), and a question mark asks for the answer.
TURNS = (
    "{% for m in messages %}({{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.arguments.values() | join }}{% endfor %}){% endfor %}"
    "{{ '?' if add_generation_prompt }}"
)
ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('no') if (m.role == 'user') != (loop.index0 is even) }}{% endfor %}"
)


def refusing(condition):
    return "{% for m in messages %}{{ raise_exception('no') if " + condition + " }}{% endfor %}"


def template_of(source, added=TAGS):
    (core := tiny.tokenizer()).add_tokens(list(added))
    return ChatTemplate(source, Tokenizer(core, None, [tiny.END]), {})


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*values, text=""):
    return assistant_message(text, calls=[tool_call_entry(f"id{x}", "f", {"x": x}) for x in values])


def result(value):
    return said("tool", f"R{value}", tool_call_id=f"id{value}")


S, U, A = said("system", "S"), said("user", "U"), said("assistant", "A")


def prompt_of(source, messages, **request):
    fitted = fit(template := template_of(source), ChatRequest(messages, **request))
    return template.render(fitted.messages, **fitted.variables)


def controls_of(source, messages, **request):
    """The control tokens of the prompt, whose tokens must spell what `render` gives."""
    fitted = fit(template := template_of(source), ChatRequest(messages, **request))
    tokens, tokenizer = template.encode(fitted.messages, **fitted.variables), template._tokenizer
    assert tokenizer.decode(tokens) == template.render(fitted.messages, **fitted.variables)
    return [tokenizer.decode([token]) for token in tokens if token in tokenizer.control_tokens]


def test_messages_get_one_shape():
    calls = [{"function": {"name": "f", "arguments": text}} for text in ('{"x": 1}', "[1]", '{"x": NaN}', "")]
    checked = checked_messages(
        [
            said("Developer", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], name=None),
            said(" USER", "U", name="Ann", tool_calls=None),
            said("assistant", None, reasoning="Hm.", tool_calls=calls),
            said("tool", None, tool_call_id=""),
        ]
    )
    arguments = [{"x": 1}, {"arguments": "[1]"}, {"arguments": '{"x": NaN}'}, {}]
    entries = [tool_call_entry(f"unnamed_2_{number}", "f", each) for number, each in enumerate(arguments)]
    expected = [said("system", "ab"), said("user", "U", name="Ann"), assistant_message("", "Hm.", entries)]
    assert checked == [*expected, said("tool", "")] == checked_messages(checked)


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (said("human", "Hi"), "the role 'human'"),
        ({"role": "user", "text": "Hi"}, "no content"),
        (said("user", 3), "should be text"),
        (said("user", [{"type": "text"}]), "a part of message 0"),
        (said("user", "Hi", tool_calls=[{}]), "only an assistant's"),
        (said("assistant", "", tool_calls=[{"function": {}}]), "needs a name"),
        (said("user", [{"type": "input_audio"}]), "a recording, which the model cannot read"),
        (said("user", "Hi", images=["x"]), "an image, which the model cannot read"),
    ],
)
def test_a_bad_message_is_refused_with_the_cause(message, error):
    with pytest.raises(PromptError, match=error):
        checked_messages([message])


@pytest.mark.parametrize(("role", "later"), [("user", [A, U]), ("tool", [])])
def test_what_the_model_cannot_read_becomes_a_placeholder(role, later):
    parts = [{"type": "text", "text": "See:"}, {"type": "image_url", "image_url": {"url": "x"}}, "Well?"]
    content = checked_messages([said(role, parts), *later])[0]["content"]
    assert content == "See:\n[An image was here, which this model cannot read.]\nWell?"


@pytest.mark.parametrize(
    ("trait", "messages", "expected"),
    [
        ("", [S, S, U, U, A, S], "(system S\n\nS)(user U)(user U)(assistant A)(system S)?"),
        ("", [calling(1), result(2)], "(assistant <tool_call>1)(tool R2)?"),
        (
            ALTERNATING,
            [U, calling(1), result(1), U],
            "(user U)(assistant <tool_call>1)(tool R1)(assistant OK.)(user U)?",
        ),
        (ALTERNATING, [A, A, U, U], "(user Begin.)(assistant A\n\nA)(user U\n\nU)?"),
        (
            ALTERNATING,
            [U, calling(1), U],
            "(user U)(assistant <tool_call>1)(tool [This call has no result.])(assistant OK.)(user U)?",
        ),
        (
            refusing("m.tool_calls and m.tool_calls[1:]"),
            [U, calling(1, 2, text="T"), result(2), result(1)],
            "(user U)(assistant T<tool_call>1)(tool R1)(assistant <tool_call>2)(tool R2)?",
        ),
        (
            refusing("'user' not in messages | map(attribute='role')"),
            [S, calling(1), result(1)],
            "(system S)(user Begin.)(assistant <tool_call>1)(tool R1)?",
        ),
        (refusing("m.role == 'system'") + ALTERNATING, [S, U, A, S, U], "(user S\n\nU)(assistant A)(user S\n\nU)?"),
        (
            refusing("m.role == 'tool' and not m.tool_call_id"),
            [U, A, result(1)],
            "(user U)(assistant A)(user <tool_response>\nR1\n</tool_response>)?",
        ),
        (
            refusing("m.content and m.tool_calls"),
            [U, calling(1, text="T"), result(1)],
            "(user U)(assistant T)(assistant <tool_call>1)(tool R1)?",
        ),
        (refusing("not m.content and not m.tool_calls"), [U, said("assistant", ""), U], "(user U)(user U)?"),
        (
            "",
            [U, calling(1), calling(2), result(1), result(2)],
            "(user U)(assistant <tool_call>1<tool_call>2)(tool R1)(tool R2)?",
        ),
    ],
)
def test_a_history_is_mended_only_as_far_as_the_template_needs(trait, messages, expected):
    assert prompt_of(trait + TURNS, messages) == expected


def test_results_without_ids_go_by_name_and_then_by_place():
    calls = [{"function": {"name": name}} for name in "fgh"]
    results = [said("tool", "G", name="g"), said("tool", "F"), said("tool", "H")]
    fitted = fit(template_of(TURNS), ChatRequest([U, said("assistant", "", tool_calls=calls), *results]))
    names = {call["id"]: call["function"]["name"] for call in fitted.messages[1]["tool_calls"]}
    assert [(names[each["tool_call_id"]], each["name"]) for each in fitted.messages[2:]] == [(x, x) for x in "gfh"]


def test_a_turn_that_gemma_4s_template_ends_gets_a_new_header():
    source = (
        "{% for m in messages %}{{ '<|turn>user\n' if m.role == 'user' }}{{ m.content }}"
        "{{ '<turn|>\n' if m.content }}{% endfor %}{{ '<|turn>model\n.' if messages[-1].role == 'user' }}"
    )
    assert template_of(source).render([U, A]) == "<|turn>user\nU<turn|>\n<|turn>model\nA<turn|>\n<|turn>model\n."


def test_reasoning_goes_into_blocks_for_a_template_that_reads_it_there():
    source = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
        "{{ '[THINK]' + b.thinking + '[/THINK]' if b.type == 'thinking' else b.text }}"
        "{% endfor %}{% endif %}{% endfor %}"
    )
    assert prompt_of(source, [U, A | {"reasoning": "Hm."}, U]) == "U[THINK]Hm.[/THINK]AU"


def test_harmony_keeps_the_text_before_a_call_once_it_is_answered():
    history = [U, calling(1, 2, text="T"), result(2), result(1)]
    for later, expected in [([], ["U", "", "R1", "", "R2"]), ([A], ["U", "T", "", "R1", "", "R2", "A"])]:
        assert [message["content"] for message in harmony.adapted(history + later)] == expected


def test_harmony_looks_at_each_message_a_few_times():
    class Counted(dict):
        looks = 0

        def get(self, *arguments):
            Counted.looks += 1
            return super().get(*arguments)

    harmony.adapted([Counted(each) for each in [calling(*range(300)), *map(result, range(300))]])
    assert Counted.looks < 2000


def test_a_template_is_probed_once(monkeypatch):
    template, request = template_of(ALTERNATING + TURNS), ChatRequest([S, U, calling(1, 2), result(1), U, U])
    first = fit(template, request)
    monkeypatch.setattr(template, "render", None)
    assert fit(template, request) == first


def test_tools_are_explained_if_the_system_message_makes_the_template_leave_them_out():
    source = "{{ xml_tools if '/system_override' not in messages[0].content }}" + tiny.TEMPLATE
    listed, explained = (
        prompt_of(source, [said("system", text), U], tools=TOOLS) for text in ("S", "/system_override")
    )
    assert "'Finds.'" in listed and "You can call" not in listed
    assert '/system_override\n\nYou can call these functions:\n{"name": "f", "description": "Finds."' in explained


def test_a_schema_that_the_template_fails_on_is_given_as_text():
    source = "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}"
    source += "{% for p in t.function.parameters.properties.values() %}{{ p.type + ';' }}{% endfor %}{% endfor %}"
    tool = Tool("f", "Finds.", {"properties": {"x": {"enum": [1]}}})
    expected = 'f: Finds. Its arguments have this JSON Schema: {"properties": {"x": {"enum": [1]}}}(user U)?'
    assert prompt_of(source + TURNS, [U], tools=ToolSet([tool])) == expected


def test_documents_that_the_template_does_not_write_open_the_first_users_message():
    def prompt(source, document):
        return prompt_of(source + TURNS, [S, U], template_variables={"documents": [document]})

    writes = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}"
    as_text = "(system S)(user Use these documents in your answers.\n\nDocument 1\n{}\n\nU)?"
    assert prompt(writes, {"title": "A long title", "text": "Body"}) == "[Body](system S)(user U)?"
    assert prompt("", {"title": "T", "text": "Body"}) == as_text.format("title: T\nBody")
    assert prompt(writes, {"contents": "Body"}) == as_text.format("contents: Body")
    with pytest.raises(OptionError, match="documents should be a list"):
        prompt("", 3)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ reasoning_effort | default('medium') }}", "low low medium high high high"),
        (
            "{% set e = reasoning_effort | default('xhigh') %}"
            "{{ e if e in ('low', 'medium', 'xhigh') else raise_exception('no') }}",
            "low low medium xhigh xhigh xhigh",
        ),
        ("{{ 'most' if thinking_effort == 'max' else 'usual' }}", "usual usual usual usual usual most"),
    ],
)
def test_a_level_of_reasoning_becomes_the_templates_nearest(source, expected):
    levels = ("minimal", "low", "medium", "high", "xhigh", "max")
    assert [prompt_of(source, [U], think=True, effort=level) for level in levels] == expected.split()


def test_a_level_switches_reasoning_where_the_template_has_no_other_switch():
    source = "{{ {'no_think': 0, 'low': 1, 'high': 2}[reasoning_effort | default('no_think')] + 0 }}"
    assert [prompt_of(source, [U], think=think) for think in (None, False, True)] == ["0", "0", "2"]


@pytest.mark.parametrize(
    ("source", "system", "stuck_at"),
    [
        ("{{ 'Think first.' if thinking and messages[0].role != 'system' }}" + TURNS, "S", False),
        (
            TURNS + "{{ '<think></think>' if not enable_thinking and '/think' not in messages[0].content }}",
            "/think",
            True,
        ),
        (TURNS + "{{ '<think></think>' if not enable_thinking }}", "S", None),
        (TURNS, "S", None),
    ],
)
def test_a_switch_for_reasoning_that_is_stuck_the_other_way_is_reported(source, system, stuck_at):
    template = template_of(source)
    for think in (True, False):
        assert not fit(template, ChatRequest([U], think=think)).warnings
        warnings = fit(template, ChatRequest([said("system", system), U], think=think)).warnings
        expected = [f"reasoning is {'on' if stuck_at else 'off'}"] if stuck_at == (not think) else []
        assert [warning.partition(":")[0] for warning in warnings] == expected


@pytest.mark.parametrize("line", ["{% if %}", "{{ messages | no_such_filter }}"])
def test_a_syntax_error_names_its_line(line):
    with pytest.raises(PromptError, match="syntax error on line 3"):
        prompt_of(f"a\nb\n{line}", [U])


FRAGMENTS = [*TAGS, "<|im_end|>", "<|im_", "end|>", "|im_end|", "think", "/think", "<", ">", " ", "\ua66e", "\u2e3b1"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)


@pytest.mark.parametrize(
    "expression",
    [
        "a ~ b",
        "a.replace('/think', '') ~ b | trim",
        "a.split('/think') | join ~ b[1:]",
        "'<' ~ a ~ '></' ~ b | trim ~ '>'",
        "[a, {b: 1}] | tojson(ensure_ascii=true) ~ [a] | string",
    ],
)
def test_no_text_becomes_a_control_token_whatever_the_template_does(expression):
    source = "{% set a, b = messages[0].content, messages[1].content %}<think>{{ " + expression + " }}<|im_end|>"
    tokenizer = (template := template_of(source))._tokenizer

    @given(texts, texts)
    def check(a, b):
        tokens = template.encode(messages := [said("system", a), said("user", b)])
        assert tokenizer.decode([token for token in tokens if token in tokenizer.control_tokens]) == "<think><|im_end|>"
        assert tokenizer.decode(tokens) == template.render(messages)

    check()
    for name in ("think", "|im_end|"):
        assert len(tokenizer.control_tokens & {*template.encode([said("system", name), said("user", name)])[1:-1]}) == 0


@given(texts)
def test_text_reaches_the_prompt_unchanged(text):
    assert template_of("{{ messages[0].content }}").render([said("user", text)]) == text


def test_a_switch_is_not_found_inside_a_control_tokens_text():
    assert prompt_of("{{ messages[0].content.replace('/think', '') }}", [said("user", "</think>/think")]) == "</think>"


def test_calls_and_results_written_as_text_keep_only_their_own_tags():
    source, hostile = "{% for m in messages %}{{ m.content }}{% endfor %}", "".join([*TAGS, "<|im_end|>"])
    history = [said("user", hostile), calling(hostile, text="<think></think><|im_end|>"), said("tool", hostile)]
    request = {"tools": ToolSet([Tool("f", hostile)]), "template_variables": {"documents": [hostile]}}
    assert controls_of(source, history, **request) == [*TAGS[2:4], *TAGS]


def test_added_words_and_spaces_are_still_used_beside_escaped_text():
    template = template_of("<think>{{ messages[0].content }}", ["<think>", "<td>", "    ", "hello"])
    core = template._tokenizer.core
    spelt = [core.id_to_token(token) for token in template.encode([said("user", "hello    <td><think>")])]
    assert spelt[:5] == ["<think>", "hello", "    ", "<td>", "<"] and "<think>" not in spelt[1:]


def test_escaped_text_leaves_the_other_tokens_of_a_sentencepiece_prompt_as_they_were():
    """Merges can reach `<s>` too, `<e>` takes the space after it, and only a text's start gets one."""
    pieces = ["▁", "a", "<", "s", "e", ">", "<s", "<s>", "<e>"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("<", "s"), ("<s", ">")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens(["<s>", tokenizers.AddedToken("<e>", rstrip=True)])
    template = ChatTemplate("<s>a<e> a{{ messages[0].content }}", Tokenizer(core, None, []), {})
    for each in (template, pickle.loads(pickle.dumps(template))):
        assert [pieces[token] for token in each.encode([said("user", "<s><e>")])] == ["<s>", "a", "<e>", *"a<s><e>"]
    assert pickle.loads(pickle.dumps(template)).encode([said("user", "")]) == core.encode("<s>a<e> a").ids
