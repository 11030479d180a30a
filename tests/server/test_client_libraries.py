"""ollama's package, LangChain's and LlamaIndex's classes for it, and OpenAI's package, with only the address changed.

Each chats, finishes a tool loop, gets structured output and embeds, through one server with two models. The chat model
follows a script. With TOKENLEAP_AGENT_MODEL they run again on that model and all-MiniLM-L6-v2.
"""

import asyncio
import json
import os
from types import SimpleNamespace

import pytest
from numpy.testing import assert_array_equal
from pydantic import BaseModel
from support import agents, encoders, tiny
from support.batches import on_each_job
from support.dialects import FAMILIES, Speaker, stand_in_template
from support.serving import in_pool

from tokenleap import Embedder
from tokenleap.server.models import host

pytestmark = pytest.mark.slow

CAPITAL = "What is the capital of France? Answer in one word."
AS_JSON = "Give the capital of France, and its country, as JSON."
TEXTS = ["The lantern is in the shed.", "Winter is long."]
QWEN = FAMILIES["qwen3"]
SCRIPTS = {  # The first that is found in the prompt chooses the answer.
    "Sleet": "It is 17 degrees.",
    agents.QUESTION: QWEN.call("get_weather", {"city": "Paris"}),
    AS_JSON: '{"city": "Paris", "country": "France"}',
    CAPITAL: "<think>\nEasy.\n</think>\n\nParis.",
}


class Capital(BaseModel):
    city: str
    country: str


def with_ollama(url, model, embedder, tool):
    import ollama

    def ask(question, **more):
        return client.chat(model, [{"role": "user", "content": question}], **more)

    client = ollama.Client(url)
    assert {each.model for each in client.list().models} == {f"{model}:latest", f"{embedder}:latest"}
    assert "tools" in client.show(model).capabilities
    yield "".join(piece.message.content for piece in ask(CAPITAL, stream=True))
    messages = [{"role": "user", "content": agents.QUESTION}]
    for _ in range(agents.MAX_TURNS):
        messages.append(answer := client.chat(model, messages, tools=[tool]).message)
        if not answer.tool_calls:
            break
        for call in answer.tool_calls:
            messages.append(
                {"role": "tool", "tool_name": call.function.name, "content": tool(**call.function.arguments)}
            )
    yield answer.content
    yield Capital.model_validate_json(client.generate(model, AS_JSON, format=Capital.model_json_schema()).response)
    assert f"{model}:latest" in [each.model for each in client.ps().models]
    yield client.embed(embedder, TEXTS).embeddings


def with_langchain(url, model, embedder, tool):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool as as_tool
    from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

    chat = ChatOllama(model=model, base_url=url)
    assert "Paris" in OllamaLLM(model=model, base_url=url, validate_model_on_init=True).invoke(CAPITAL)
    yield "".join(piece.content for piece in chat.stream(CAPITAL))
    messages, function = [HumanMessage(agents.QUESTION)], as_tool(tool)
    for _ in range(agents.MAX_TURNS):
        messages.append(answer := chat.bind_tools([function]).invoke(messages))
        if not answer.tool_calls:
            break
        messages += map(function.invoke, answer.tool_calls)
    assert answer.usage_metadata["output_tokens"] > 0
    yield answer.content
    yield chat.with_structured_output(Capital).invoke(AS_JSON)
    yield OllamaEmbeddings(model=embedder, base_url=url).embed_documents(TEXTS)


def with_llama_index(url, model, embedder, tool):
    from llama_index.core import PromptTemplate
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.embeddings.ollama import OllamaEmbedding
    from llama_index.llms.ollama import Ollama

    async def run_agent():
        return str(await FunctionAgent(tools=[tool], llm=llm).run(agents.QUESTION))

    llm = Ollama(model=model, base_url=url)
    assert (
        llm.metadata.context_window
        == llm.client.show(model).modelinfo[f"{llm.client.show(model).details.family}.context_length"]
    )
    yield llm.complete(CAPITAL).text
    yield asyncio.run(run_agent())
    yield llm.structured_predict(Capital, PromptTemplate(AS_JSON))
    yield OllamaEmbedding(model_name=embedder, base_url=url).get_text_embedding_batch(TEXTS)


def with_openai(url, model, embedder, tool):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="any")
    completions = client.chat.completions
    yield completions.create(model=model, messages=[{"role": "user", "content": CAPITAL}]).choices[0].message.content
    messages = [{"role": "user", "content": agents.QUESTION}]
    function = {"name": tool.__name__, "description": agents.DESCRIPTION, "parameters": agents.PARAMETERS}
    for _ in range(agents.MAX_TURNS):
        reply = completions.create(model=model, messages=messages, tools=[{"type": "function", "function": function}])
        messages.append(answer := reply.choices[0].message)
        if not answer.tool_calls:
            break
        for call in answer.tool_calls:
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": tool(**json.loads(call.function.arguments))}
            )
    yield answer.content
    asked = [{"role": "user", "content": AS_JSON}]
    yield completions.parse(model=model, messages=asked, response_format=Capital).choices[0].message.parsed
    yield [each.embedding for each in client.embeddings.create(model=embedder, input=TEXTS).data]


def scripted(make_core):
    def make(*arguments):
        speaker = Speaker(SimpleNamespace(_core=(core := make_core(*arguments))))

        def choose(requests):
            prompt = core.model.tokenizer.decode(requests[0].tokens)
            speaker.script = next(script for words, script in SCRIPTS.items() if words in prompt)

        on_each_job(core, choose)
        return core

    return make


@pytest.fixture(scope="module", params=["scripted", "real"])
def served(request, tmp_path_factory):
    """The server's address, its two models' names, and the vectors of `TEXTS`."""
    with pytest.MonkeyPatch.context() as patched:
        if request.param == "scripted":
            model, embedder = tmp_path_factory.mktemp("chat"), encoders.bert(tmp_path_factory.mktemp("embedder"))
            tiny.save_model(model, tiny.llama(max_position_embeddings=8192), ends=True)
            (model / "chat_template.jinja").write_text(stand_in_template(QWEN))
            patched.setattr(host, "EngineCore", scripted(host.EngineCore))
            options = {"engine": {"draft": "none"}}
        elif model := os.environ.get("TOKENLEAP_AGENT_MODEL"):
            embedder = "sentence-transformers/all-MiniLM-L6-v2"
            options = {"engine": {"threads": None}, "sampling": {"temperature": 0}}
        else:
            pytest.skip("set TOKENLEAP_AGENT_MODEL to a model that can call tools")
        with in_pool(model, embedder, **options) as server:
            names = [each.id for each in server.client.models.list()]
            yield server.url, *names, Embedder.load(embedder, threads=1).embed(TEXTS, normalize=True)


@pytest.mark.parametrize("library", [with_ollama, with_langchain, with_llama_index, with_openai])
def test_chat_tools_structured_output_and_embeddings(served, library):
    *where, expected = served
    chatted, after_tool, structured, vectors = library(*where, agents.weather_tool(cities := []))
    assert "Paris" in chatted and "<think>" not in chatted
    assert (cities, "17" in after_tool) == (["Paris"], True)
    assert structured == Capital(city="Paris", country="France")
    assert_array_equal(vectors, expected)
