"""The Python API."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import tiny
from support.gguf_files import convert_llama
from support.scripted import GREEDY, Scripted, plain

from tokenleap import Engine, OptionError, PromptError, Sampling, load_draft, load_model
from tokenleap.drafters import pairs

PROMPT = tiny.some_tokens(30)


def test_greedy_text_is_what_transformers_generates(llama_folder):
    import torch

    expected = tiny.llama().generate(torch.tensor([PROMPT]), max_new_tokens=25, do_sample=False)[0, 30:].tolist()
    result = Engine.load(llama_folder, quant="none").generate(PROMPT, max_tokens=25, sampling=GREEDY)
    assert result.tokens == expected
    assert result.text == tiny.tokenizer().decode(expected, skip_special_tokens=False)


def test_the_three_kinds_of_prompt_agree(target):
    text = "<|im_start|>user\nthe end<|im_end|>\n<|im_start|>assistant\n"
    prompts = [text, tiny.tokenizer().encode(text).ids, [{"role": "user", "content": "the end"}]]
    assert len({tuple(plain(target, prompt, 12).tokens) for prompt in prompts}) == 1


def test_steps_add_up_and_then_stay_empty(target):
    generation = Engine(target).begin(PROMPT, max_tokens=20, sampling=GREEDY)
    steps = list(generation)
    expected = plain(target, PROMPT, 20)
    assert [token for step in steps for token in step.tokens] == expected.tokens
    assert "".join(step.text for step in steps) == expected.text
    assert [step.done for step in steps] == [False] * (len(steps) - 1) + [True]
    after = generation.step()
    assert (after.tokens, after.text, after.done) == ([], "", True)
    assert (expected.stats.prompt_tokens, expected.stats.generated, expected.stats.steps) == (30, 20, 19)


def test_a_new_request_closes_the_open_one(target):
    engine = Engine(target, target, schedule="chain", max_draft=3)
    first = engine.begin(PROMPT, sampling=GREEDY)
    first.step(), first.step()
    with engine.begin(PROMPT + first.tokens, sampling=GREEDY) as second:
        assert first.step().done
        assert first.tokens + second.step().tokens == plain(target, PROMPT, 6).tokens
        assert second.stats.cached_tokens == 34
    assert second.step().done


def test_many_engines_share_weights_across_threads(target, sibling_folder):
    draft = load_draft(sibling_folder)

    def answer(seed):
        engine = Engine(target, draft=draft, context=256, schedule="tree", max_draft=5, threads=2)
        return engine.generate(PROMPT, max_tokens=60, sampling=Sampling(seed=seed)).tokens

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, range(12))) == [
            plain(target, PROMPT, 60, Sampling(seed=s)).tokens for s in range(12)
        ]


def test_an_engine_survives_an_interruption(target):
    expected = plain(target, PROMPT, 30).tokens

    def interrupt(position):
        if position == 40 and not draft.confidence < 0.9:
            draft.confidence = 0.8
            raise KeyboardInterrupt

    draft = Scripted(PROMPT + expected, on_pass=interrupt)
    engine = Engine(target, [draft, target], schedule="chain", max_draft=3)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPT, max_tokens=30, sampling=GREEDY)
    assert engine.generate(PROMPT, max_tokens=30, sampling=GREEDY).tokens == expected


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "not NoneType"),
        ([1] * 64, "64 tokens.*context of 64"),
        ([1, 9999], "9999"),
        ([-1], "-1"),
        ("a\ud800", "Unicode"),
        (["hello"], "message 0"),
        ([{"role": "user", "content": 5}], "content of message 0"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
    ],
)
def test_a_bad_prompt_is_named_and_costs_nothing(target, prompt, message):
    engine = Engine(target, context=64)
    generation = engine.begin(PROMPT, max_tokens=5, sampling=GREEDY)
    with pytest.raises(PromptError, match=message):
        engine.begin(prompt)
    assert [token for step in generation for token in step.tokens] == plain(target, PROMPT, 5).tokens


@pytest.mark.parametrize(
    "option",
    [
        *({"context": value} for value in (0, 1025, "big")),
        *({"threads": value} for value in (0, True, 1.5)),
        *({"draft": value} for value in (3, "", [["none"]])),
        {"batch": 0},
        {"quant": "q3"},
        {"draft_quant": "q3"},
        {"device": "tpu"},
        {"schedule": "fast"},
        {"max_draft": -1},
        {"min_confidence": 2},
        {"n_ctx": 10},
    ],
    ids=str,
)
def test_a_bad_option_is_named(llama_folder, option):
    with pytest.raises(OptionError, match=next(iter(option))):
        Engine.load(llama_folder, **option)


@pytest.mark.parametrize("name", [name for name in vars(Sampling()) if name != "seed"])
@pytest.mark.parametrize("value", [-101, float("nan"), float("inf"), 10**400, "1", None])
def test_a_bad_sampling_value_is_named(name, value):
    with pytest.raises(OptionError, match=name):
        Sampling(**{name: 1.5 if (name, value) == ("repeat_last_n", None) else value})  # There None is the default.


@pytest.mark.parametrize(
    "option", [{"max_tokens": 0}, {"stop": [""]}, {"stop": 3}, {"sampling": {"top_k": 1}}], ids=str
)
def test_a_bad_request_option_is_named(target, option):
    with pytest.raises(OptionError, match=next(iter(option))):
        Engine(target).generate("Hi", **option)


def test_a_vocabulary_that_differs_in_one_token_drafts_through_text(target, tmp_path):
    tiny.save_model(tmp_path, tiny.llama())
    tiny.tokenizer([*tiny.MERGES[:-1], ("o", "n")]).save(str(tmp_path / "tokenizer.json"))
    result = Engine(target, tmp_path, schedule="chain", max_draft=2).generate(PROMPT, max_tokens=20, sampling=GREEDY)
    assert result.tokens == plain(target, PROMPT, 20).tokens
    assert list(result.stats.by_drafter) == ["universal"] and result.stats.drafted


def test_embeddings_may_differ_in_spare_rows(target, tmp_path):
    padded = load_model(tiny.save_model(tmp_path, tiny.llama(vocab_size=400)))
    sampling = Sampling(seed=0, repeat_penalty=1.2, presence_penalty=1)
    for main, draft in ((target, padded), (padded, target)):
        result = Engine(main, draft, schedule="chain", max_draft=3).generate(PROMPT, max_tokens=40, sampling=sampling)
        assert result.tokens == plain(main, PROMPT, 40, sampling).tokens


@pytest.mark.parametrize(
    ("name", "draft", "drafters", "note"),
    [
        ("Big Model 9b", "sibling", ["lookup", "model"], "drafting with"),
        ("Big Model 9b", "/no/such/draft", ["lookup"], "lookup alone"),
        ("Other", "sibling", ["lookup"], "no draft is known"),
    ],
)
def test_auto_goes_by_the_name_in_the_metadata(
    llama_folder, sibling_folder, tmp_path, monkeypatch, caplog, name, draft, drafters, note
):
    monkeypatch.setattr(
        pairs, "PAIRS", [pairs.Pair("Big-Model-9B", draft.replace("sibling", str(sibling_folder)), "q4_0")]
    )
    target = load_model(convert_llama(llama_folder, tmp_path / "x.gguf", **{"general.name": name}))
    caplog.clear()
    with caplog.at_level(logging.INFO, "tokenleap"):
        engines = [Engine(target), Engine(target)]
    assert [list(engine.generate("Hi", max_tokens=3).stats.by_drafter) for engine in engines] == [drafters] * 2
    assert sum(note in message for message in caplog.messages) == 1
