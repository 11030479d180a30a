"""Everyday questions for a real model, through the real server. It takes minutes, so it runs only when asked:

TOKENLEAP_ANSWERS_MODEL=ibm-granite/granite-3.3-2b-instruct pytest tests/server/test_real_answers.py -s
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from support.serving import in_process

QUESTIONS = [
    "What is 2+2?",
    "What is the capital of France?",
    "Hi!",
    "Who wrote Hamlet?",
    "How many days are in a leap year?",
    "Translate 'good morning' into Spanish.",
    "Name a fruit that is yellow.",
    "Thanks, that is all.",
    "Which planet is the largest?",
    "Tell me a short joke.",
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "Get the current weather for a city", "parameters": CITY},
    }
]
ANSWER = {"type": "object", "properties": {"answer": {"type": "string", "minLength": 1}}, "required": ["answer"]}
MARKER = re.compile(r"<\||\|>|</?(tool_call|think|response)>|^\s*\[\s*\]")


@pytest.fixture(scope="module")
def server():
    if not (model := os.environ.get("TOKENLEAP_ANSWERS_MODEL")):
        pytest.skip("set TOKENLEAP_ANSWERS_MODEL to a model that can call tools and fill in the middle")
    with in_process(model, "--threads", 2, "--draft", "lookup", "--parallel", 10) as server:
        yield server


def ask(server, question, **options):
    choice = server.chat([{"role": "user", "content": question}], temperature=0, **options).choices[0]
    print(f"{question} -> {choice.message.content!r} {[call.function for call in choice.message.tool_calls or []]}")
    return choice


def is_an_answer(content):
    """An answer has words, and does not start with what is left of a list of calls."""
    return re.search(r"\w", content) and not re.match(r"[\s\[\],]", content)


def test_a_wanted_call_is_made(server):
    message = ask(server, "What is the weather in Paris?", tools=TOOLS, max_tokens=60).message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert (calls, message.content or "") == ([("get_weather", {"city": "Paris"})], "")


def test_questions_that_need_no_tool_get_an_answer(server):
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        choices = list(pool.map(lambda question: ask(server, question, tools=TOOLS, max_tokens=40), QUESTIONS))
    for message in (choice.message for choice in choices):  # Whether to call the tool is the model's own decision.
        assert message.tool_calls or is_an_answer(message.content)
        assert not MARKER.search(message.content or "") and '"arguments"' not in (message.content or "")


def test_questions_under_a_schema_get_json(server):
    formats = [{"type": "json_schema", "json_schema": {"name": "a", "schema": ANSWER}}, {"type": "json_object"}] * 5
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        choices = list(pool.map(lambda q, f: ask(server, q, response_format=f, max_tokens=48), QUESTIONS, formats))
    for choice, wanted in zip(choices, formats, strict=True):
        content = choice.message.content
        assert content.startswith("{") and not MARKER.search(content)
        assert not getattr(choice.message, "reasoning_content", None)
        if choice.finish_reason == "stop":
            jsonschema.validate(json.loads(content), ANSWER if "json_schema" in wanted else {"type": "object"})
    assert "Paris" in choices[1].message.content


@pytest.mark.parametrize(("typed", "expected"), [("", "return y"), ("retu", "rn y")])
def test_a_prefix_that_ends_inside_a_token_is_continued(server, typed, expected):
    body = {"input_prefix": f"def f(x):\n    y = x + 1\n    {typed}", "input_suffix": "\n\nprint(f(1))\n"}
    assert server.reply("/infill", body | {"temperature": 0, "n_predict": 8})["content"].startswith(expected)


@pytest.mark.parametrize("question", QUESTIONS[:3])
def test_an_empty_list_of_calls_is_followed_by_words(server, question):
    """Granite opens a list for most questions. Here it cannot start an item, so it leaves the list empty."""
    starts = (server.reply("/tokenize", {"content": text})["tokens"][0] for text in ("[", "[{", '[{"'))
    message = ask(
        server, question, tools=TOOLS, max_tokens=16, logit_bias={str(token): -100 for token in starts}
    ).message
    assert is_an_answer(message.content) and not MARKER.search(message.content)
