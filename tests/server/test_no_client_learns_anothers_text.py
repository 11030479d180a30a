"""Whose cache it is: what one client of the server can learn of another's text, and what it still gets to reuse."""

import json
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby, pairwise
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from support import families, tiny, vocabularies
from support.batches import Bench
from support.command import tokenleap
from support.replicas import in_cluster
from support.scripted import GREEDY, plain
from support.serving import CHAT, HI, MESSAGES, RESPONSES, TEXT, in_process, in_thread

from tokenleap import Engine, load_model
from tokenleap.chat.preparation import prepare
from tokenleap.chat.requests import AnswerOptions, ChatRequest
from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.drafters.model_draft import ModelDraft
from tokenleap.drafters.text.bridge import Bridge
from tokenleap.drafters.text.transcript import Transcript
from tokenleap.drafters.text.vocabulary import Vocabulary
from tokenleap.models.runner import ModelRunner
from tokenleap.prefix_cache import folder
from tokenleap.prefix_cache.keys import Sender, Sharing, TextKeys, tokens_of

SECRET, OTHER_SECRET = "7305918246", "1462830597"
LEAD = "My account number is "
X = ord("x") - 33
SHORT = {"max_tokens": 4, "temperature": 0, "logit_bias": {tiny.END: -100}}
SAYS_X = {"max_tokens": 8, "temperature": 0, "logit_bias": {X: 100}}
CLIENT = Sender(b"scope", to_the_token=False)


def said(role, content):
    return {"role": role, "content": content}


SYSTEM = said("system", "Follow our policy. " * 8)


@pytest.fixture(autouse=True)
def _empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLEAP_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """They have an end token, as every chat model has."""

    def saved(network):
        return load_model(tiny.save_model(tmp_path_factory.mktemp("ending"), network, ends=True))

    wide, tokenizer = saved(tiny.llama(vocab_size=vocabularies.SIZE)), vocabularies.tokenizer("smollm")
    return {
        "target": saved(tiny.llama()),
        "recurrent": saved(families.reference("qwen3_5")),
        "sibling": saved(tiny.perturbed(tiny.llama(), 0.08)),
        "stranger": replace(wide, tokenizer=tokenizer, template=ChatTemplate(tiny.TEMPLATE, tokenizer, {})),
    }


def engine_of(models, draft="none", target="target", **options):
    return Engine(models[target], models.get(draft, draft), schedule="chain", max_draft=4, threads=1, **options)


def cached(server, messages, headers=None, **fields):
    usage = server.reply(CHAT, {"messages": messages} | SAYS_X | fields, headers)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@contextmanager
def counting_rows():
    """Yields a list that gets the size of every pass of any network."""
    rows, run = [], ModelRunner.run

    def counted(runner, inputs, **others):
        rows.append(sum(len(each.tokens) for each in inputs))
        return run(runner, inputs, **others)

    with mock.patch.object(ModelRunner, "run", counted):
        yield rows


def gauges(server):
    listed = text_string_to_metric_families(server.call("/metrics").text)
    own = (family for family in listed if family.type == "gauge" and family.name.startswith("tokenleap_"))
    return {s.name: s.value for family in own for s in family.samples if not s.name.endswith("_created")}


def continued(*messages):
    return CHAT, {"messages": messages, "continue_final_message": True}


# Each has the victim's request for a secret, and the ways in which a guess at its start can be sent.
PLACES = {
    "a message": (
        lambda text: (CHAT, {"messages": [SYSTEM, said("user", LEAD + text)]}),
        lambda text: (
            TEXT,
            {"prompt": f"<|im_start|>system\n{SYSTEM['content']}<|im_end|>\n<|im_start|>user\n{LEAD}{text}"},
        ),
    ),
    "a long message": (lambda text: (CHAT, {"messages": [said("user", "z" * 70 + LEAD + text)]}),),
    "a system message": (lambda text: (CHAT, {"messages": [said("system", LEAD + text), *HI]}),),
    "a raw text": (lambda text: (TEXT, {"prompt": "z" * 70 + LEAD + text}),),
    "an answer": (
        lambda text: (CHAT, {"messages": [*HI, said("assistant", LEAD + text), *HI]}),
        lambda text: continued(*HI, said("assistant", LEAD + text)),
    ),
    "a begun answer": (lambda text: continued(*HI, said("assistant", LEAD + text)),),
}


def seen_by_a_guesser(engine, place, secret, **options):
    """All that it can observe while it tries each start of SECRET, and a wrong one beside each."""
    victim, *others = PLACES[place]
    guesses = [SECRET[:count] + last for count in (0, 3, 8) for last in (SECRET[count], "x")]
    observations = []
    with in_thread(engine, **options) as server, counting_rows() as rows:
        path, body = victim(secret)
        server.reply(path, body | SHORT)
        for path, body in (way(guess) for guess in guesses for way in (victim, *others)):
            for max_tokens in (1, 4):  # With one, the guess is stored with nothing after it.
                rows.clear()
                usage = server.reply(path, body | SHORT | {"max_tokens": max_tokens})["usage"]
                observations.append((usage, list(rows), gauges(server)))
    return observations


@pytest.mark.parametrize(
    ("place", "draft", "target"),
    [
        *((place, "lookup", "target") for place in PLACES),
        *((place, draft, "target") for place in ("a message", "a long message") for draft in ("sibling", "stranger")),
        *(("an answer", draft, "target") for draft in ("sibling", "stranger")),
        ("a raw text", "stranger", "target"),
        ("a long message", "none", "recurrent"),
        ("an answer", "none", "recurrent"),
    ],
)
def test_a_guesser_sees_the_same_whatever_the_secret(models, place, draft, target):
    seen = [seen_by_a_guesser(engine_of(models, draft, target), place, each) for each in (SECRET, OTHER_SECRET)]
    assert seen[0] == seen[1]
    assert len(seen[0][0][2]) == 6


def test_the_same_guesser_does_see_a_secret_where_all_clients_are_one_person(models):
    right, wrong = (
        seen_by_a_guesser(engine_of(models, "lookup"), "a raw text", each, single_user=True)
        for each in (SECRET, OTHER_SECRET)
    )
    for column in range(3):
        assert [seen[column] for seen in right] != [seen[column] for seen in wrong]


@pytest.mark.parametrize("single_user", [False, True])
def test_lookup_copies_an_earlier_answer_only_for_a_single_user(models, single_user):
    with in_thread(engine_of(models, "lookup"), single_user=single_user) as server:
        first, second = (server.reply(CHAT, {"messages": HI} | SHORT | {"max_tokens": 30})["usage"] for _ in range(2))
    accepted = [usage["completion_tokens_details"]["accepted_prediction_tokens"] for usage in (first, second)]
    assert accepted[1] > accepted[0] + 10 if single_user else accepted[1] == accepted[0]


def test_a_draft_proposes_nothing_for_being_in_another_requests_text(models):
    def drafts(beside):
        bench = Bench(
            Engine(models["target"], ModelDraft(models["sibling"], automatic=True), schedule="chain", threads=1)
        )
        request = bench.add(tiny.some_tokens(60, below=80), 12)
        bench.add(beside, 30)
        bench.finish()
        return request.stats.drafted, request.stats.accepted

    assert drafts([1] * 60) == drafts([200] * 60)


def test_a_request_waits_for_a_running_prompt_only_up_to_a_boundary(models):
    def waited(shared):
        bench, text = Bench(engine_of(models, batch=16)), tiny.some_tokens(150)
        options = AnswerOptions(2, {"temperature": 0}, sender=CLIENT)
        bench.add(text, options=options)
        follower = bench.add([*text[:shared], *[256] * 40], options=options)
        bench.batch.step()
        waits = follower in bench.batch.waiting
        bench.finish()
        return waits, follower.stats.cached_tokens

    assert [waited(shared) for shared in (63, 64, 127, 128)] == [(False, 0), (True, 64), (True, 64), (True, 128)]


LONG = [SYSTEM, said("user", "z" * 150)]


def opening_of(model, messages):
    return len(model.tokenizer.encode(model.template.render(messages).partition("user\n")[0] + "user\n"))


def test_keys_and_salts_share_nothing_and_users_only_the_opening(models):
    opening = opening_of(models["target"], LONG)
    with in_thread(engine_of(models)) as server:
        assert cached(server, LONG, {"Authorization": "Bearer a"}, user="ann") == 0
        assert cached(server, LONG, {"x-api-key": "a"}, metadata={"user_id": "ann"}) == opening + 128
        for fields in ({"user": "bob"}, {"metadata": {"user_id": 7}}, {"safety_identifier": "eve"}, {}):
            assert cached(server, LONG, {"x-api-key": "a"}, **fields) == opening
        assert cached(server, LONG, {"x-api-key": "a"}, user="ann", cache_salt="s") == 0
        assert cached(server, LONG, {"x-api-key": "a"}, user="ann", cache_salt="s") == opening + 128
        for headers in ({"x-api-key": "b"}, {"Authorization": "Basic a"}, None):
            assert cached(server, LONG, headers, user="ann") == 0


@pytest.mark.parametrize("single_user", [False, True])
def test_each_of_several_keys_is_a_scope_with_its_own_stored_responses(models, single_user):
    a, b = {"x-api-key": "a"}, {"Authorization": "Bearer b"}
    with in_thread(engine_of(models), api_keys=["a", "b"], single_user=single_user) as server:
        assert [bool(cached(server, LONG, each)) for each in (a, b, b | {"x-api-key": "c"})] == [False, False, True]
        response = server.reply(RESPONSES, {"input": "Hi"} | SAYS_X, a)
        for headers, status in ((b, 404), (a, 200)):
            for body in (
                {"input": "More", "previous_response_id": response["id"]},
                {"input": [{"id": response["output"][0]["id"]}]},
            ):
                assert (server.call(RESPONSES, body | SAYS_X, headers).status == 200) == (status == 200)
            for method in ("GET", "DELETE"):
                assert server.call(f"{RESPONSES}/{response['id']}", None, headers, method).status == status


def test_a_single_user_reuses_to_the_token_under_any_key_but_not_under_another_salt(models):
    length = len(models["target"].template.encode(LONG))
    with in_thread(engine_of(models), single_user=True) as server:
        assert [cached(server, LONG, {"x-api-key": name}, user=name) for name in "ab"] == [0, length - 1]
        assert cached(server, LONG, cache_salt="s") == 0


@pytest.mark.parametrize("target", ["target", "recurrent"])
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_each_turn_reuses_all_of_the_one_before(models, target, path):
    messages, field, total = [SYSTEM], "input" if path == RESPONSES else "messages", 0
    with in_thread(engine_of(models, target=target)) as server, counting_rows() as rows:
        for length, answer in ((5, 8), (64, 70), (150, 1), (1, 8)):
            messages.append(said("user", "z" * length))
            rows.clear()
            server.reply(path, {field: messages} | SAYS_X | {"max_tokens": answer})
            before, total = total, len(models[target].template.encode(messages)) + answer - 1
            assert sum(rows) == total - before
            messages.append(said("assistant", "x" * answer))


@pytest.mark.parametrize("draft", ["sibling", "stranger"])
def test_a_draft_model_reuses_the_opening_and_the_turn_before(models, draft):
    def read_by_the_draft(messages):
        rows.clear()
        usage = server.reply(CHAT, {"messages": messages} | SAYS_X | {"max_tokens": 3})["usage"]
        return sum(rows) - (usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"])

    with in_thread(engine_of(models, draft)) as server, counting_rows() as rows:
        cold = read_by_the_draft(LONG)
        assert read_by_the_draft([SYSTEM, *HI]) < 40 < 200 < cold
        assert read_by_the_draft([*LONG, said("assistant", "xxx"), *HI]) < 60


def test_a_recurrent_model_with_a_thinking_template_resumes_at_the_last_boundary(models):
    model = models["recurrent"]
    source = tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    model = replace(model, template=ChatTemplate(source, model.tokenizer, {}))
    opening, messages = opening_of(model, LONG), list(LONG)
    with in_thread(Engine(model, "none", threads=1)) as server:
        assert cached(server, messages) == 0
        messages += [said("assistant", "One."), *HI]
        assert cached(server, messages) == opening + 128
        first_turn = len(model.template.encode(messages[:3], add_generation_prompt=False)) - 2
        messages += [said("assistant", "Two."), *HI]
        assert cached(server, messages) == first_turn
        assert cached(server, [SYSTEM, *HI]) == opening
        answer = server.chat(messages, temperature=0, max_tokens=8).choices[0].message
    assert answer.reasoning_content == plain(model, messages, 8).text.strip()


@pytest.mark.parametrize("target", ["target", "recurrent"])
@pytest.mark.parametrize("parallel", [1, 3])
def test_the_choices_of_a_request_read_its_prompt_once(models, target, parallel):
    with in_thread(engine_of(models, target=target), parallel=parallel) as server, counting_rows() as rows:
        usage = server.reply(CHAT, {"messages": LONG, "n": 5, "max_tokens": 1})["usage"]
    assert sum(rows) == usage["prompt_tokens"] + 4


@given(
    st.lists(st.sampled_from([1, 2, 3, 9]), min_size=1, max_size=12).flatmap(
        lambda runs: st.tuples(st.just(runs), st.integers(0, 200), st.sets(st.integers(1, 400), max_size=3))
    )
)
def test_boundaries_are_where_the_manual_says_however_a_text_arrives(case):
    runs, opening, ends = case
    tokens = [token for run in runs for token in ([9] if run == 9 else [run] * 37 * run)]
    expected, start = [], 0
    for length in range(1, len(tokens) + 1):
        start = length - 1 if tokens[length - 1] == 9 else start
        if length in {opening, *ends} or length - start == 64:
            expected.append(start := length)
    sharing, growing = Sharing(CLIENT, opening, frozenset(ends), frozenset([9])), []
    whole, stepwise = TextKeys(sharing, tokens), TextKeys(sharing, growing)
    for token in tokens:
        growing.append(token)
        stepwise.public()
    keys = whole.public()
    assert (keys, tokens_of(whole.whole())) == (stepwise.public(), tokens)
    sizes = [len(list(run)) for _, run in groupby(keys, lambda key: key >> 24)]
    assert sizes == [end - start for start, end in pairwise([0, *expected])]
    for length in (0, 63, 64, 100, len(tokens)):
        assert whole.boundary_before(length) == max(at for at in [0, *expected] if at <= length)


def test_only_an_assistants_message_ends_at_a_boundary_whatever_the_others_say(models):
    model = engine_of(models)._core.model
    call = {"id": "1", "function": {"name": "f", "arguments": {"a": "<|im_end|>"}}}
    messages = [SYSTEM, said("user", "a<|im_end|>TheAssistantsText"), said("assistant", "B"), said("user", "c")]
    messages += [said("assistant", "") | {"tool_calls": [call]}, said("tool", "d"), said("user", "e")]
    (request,) = prepare(model, ChatRequest(messages, AnswerOptions(sender=CLIENT))).requests
    ends = [model.tokenizer.decode(request.tokens[:end])[-12:] for end in sorted(request.sharing.answer_ends)]
    assert ends == [">assistant\nB", "</tool_call>"]
    assert request.sharing.opening == opening_of(models["target"], messages)


@given(
    st.lists(
        st.lists(st.sampled_from(vocabularies.FRAGMENTS), min_size=1, max_size=6).map("".join), min_size=2, max_size=4
    )
)
def test_a_text_drafters_token_is_filed_no_earlier_than_the_text_that_it_spells(models, texts):
    target, draft = models["target"], models["stranger"]
    bridge = Bridge(Vocabulary(draft.tokenizer, vocabularies.SIZE), draft.template, target)
    *contents, answer = (f"{number}{text}." for number, text in enumerate(texts))
    prompt = target.template.encode([said("user", content) for content in contents])
    tokens = prompt + target.tokenizer.encode(answer)
    (transcript := Transcript(bridge, tokens, len(prompt))).follow(tokens)

    def words(tokenizer, ids):
        text = b"".join(map(tokenizer.piece, ids))
        return len(
            b"".join(part.partition(b"\n")[2].partition(b"<|im_end|>")[0] for part in text.split(b"<|im_start|>"))
        )

    for index, place in enumerate(transcript.places(range(len(transcript.token_ids)))):
        own, known = (
            words(draft.tokenizer, transcript.token_ids[: index + 1]),
            words(target.tokenizer, tokens[: place + 1]),
        )
        assert own <= known <= own + 4


def stored_text(model):
    """Of all the files in the folder of prefixes."""
    texts = []
    for path, _ in folder.entries():
        data = path.read_bytes()
        count = int.from_bytes(data[8:16], "little")
        texts.append(model.tokenizer.decode([int.from_bytes(data[16 + 8 * i :][:3], "little") for i in range(count)]))
    return "\n".join(texts)


PRIVATE = {"instructions": SYSTEM["content"], "input": "q" * 700} | SAYS_X


@pytest.mark.parametrize(("draft", "target"), [("sibling", "target"), ("none", "recurrent")])
@pytest.mark.parametrize("single_user", [False, True])
def test_what_is_not_to_be_stored_or_is_deleted_stays_off_the_disk(models, draft, target, single_user):
    def on_disk():
        text = stored_text(models[target])
        return "policy" in text, "q" in text or "xx" in text

    with in_thread(engine_of(models, draft, target, persist_cache=True), single_user=single_user) as server:
        first = server.reply(RESPONSES, PRIVATE)
        second = server.reply(RESPONSES, PRIVATE | {"previous_response_id": first["id"], "input": "q" * 100})
        assert on_disk() == (True, True)
        for response in (first, second):
            server.reply(f"{RESPONSES}/{response['id']}", method="DELETE")
        assert not on_disk()[1]
        server.reply(RESPONSES, PRIVATE | {"store": False})
        server.reply(CHAT, {"messages": [SYSTEM, said("user", "q" * 300)], "store": False} | SAYS_X)
        assert on_disk() == (True, single_user)


def test_a_cluster_keeps_what_could_be_deleted_off_its_disks(models):
    with in_cluster([engine_of(models, persist_cache=True)]) as cluster:
        cluster.reply(RESPONSES, PRIVATE)
    assert ("policy" in stored_text(models["target"]), "q" in stored_text(models["target"])) == (True, False)


@pytest.mark.slow
def test_the_disk_serves_a_scope_after_a_restart_and_never_the_owners_prompt_to_a_client(models):
    opening = opening_of(models["target"], LONG)
    engine_of(models, persist_cache=True).generate(LONG, max_tokens=2, sampling=GREEDY)
    found = []
    for key, options in (("a", {}), ("a", {}), ("b", {}), ("a", {"single_user": True})):
        with in_thread(engine_of(models, persist_cache=True), **options) as server:
            found.append(cached(server, LONG, {"x-api-key": key}))
    assert found == [0, opening + 128, 0, 0]


def test_routing_follows_a_conversation_and_tells_a_guesser_nothing(models):
    def routes(secret):
        with in_cluster([engine_of(models), engine_of(models)]) as cluster:
            for text in (secret, *(SECRET[:count] for count in (1, 5, 9))):
                cached(cluster, [said("user", "z" * 60 + LEAD + text)], user="ann" if text == secret else "eve")
            for text in (secret, *(SECRET[:count] for count in (1, 5, 9))):
                cached(cluster, [said("user", LEAD + text)])
            for _ in range(3):
                assert cached(cluster, [said("user", LEAD + secret), said("assistant", "x" * 8), *HI]) > 40
            return cluster.replicas.calls

    assert routes(SECRET) == routes(OTHER_SECRET)


@pytest.mark.slow
def test_an_open_port_needs_a_key_or_the_word_that_none_is_meant(llama_folder):
    """With no model to load, the server never gets as far as listening."""
    flags = ["serve", "./absent", "--host", "0.0.0.0", "--port", 0]
    assert "set --api-key, or --no-api-key" in tokenleap(*flags, status=1)[1]
    assert "absent" in tokenleap(*flags, "--no-api-key", status=1)[1]
    with in_process(llama_folder, "--draft", "none", "--api-key", "a", "--api-key", "b,c") as server:
        assert [server.call("/v1/models", None, {"x-api-key": key}).status for key in ("a", "b,c", "b")] == [
            200,
            200,
            401,
        ]
        assert json.loads(server.call("/health").text) == {"status": "ok"}
