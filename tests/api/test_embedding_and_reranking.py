"""What `Embedder` promises: the model's own values, the same bits in any batch, and plain errors."""

import gc
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from support import encoders, tiny
from support.command import tokenleap
from support.encoders import EMBEDDERS, LIMIT, QUERY, RERANKERS, SHORT, TEXTS, scores, write_json
from support.hub import Hub

from tokenleap import CheckpointError, Embedder, Engine, OptionError, PromptError
from tokenleap.backends.cpu import _native
from tokenleap.backends.cpu.program import CpuProgram
from tokenleap.checkpoints.checkpoint import open_checkpoint
from tokenleap.engine.embedding import EmbeddingCore
from tokenleap.models.encoders.kinds import kind_of
from tokenleap.models.encoders.loading import build_encoder, load_encoder, outline_encoder


def exact(folder):
    return Embedder.load(folder, quant="none", threads=1)


@pytest.fixture(scope="module")
def bert(encoder_folders):
    return exact(encoder_folders["bert"])


@pytest.fixture(scope="module")
def reranker(encoder_folders):
    return exact(encoder_folders["bert reranker"])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("family", "pool"), [("bert", "mean"), ("xlm-roberta", 0), ("nomic-bert", "mean"), ("qwen3", -1)]
)
def test_vectors_are_the_pooled_states_of_transformers(encoder_folders, family, pool):
    folder = encoder_folders[family]
    model, tokenizer = (kind.from_pretrained(folder) for kind in (transformers.AutoModel, transformers.AutoTokenizer))
    with torch.no_grad():
        states = [model(**tokenizer(text, return_tensors="pt"))[0][0].numpy() for text in SHORT]
    expected = unit(np.array([each.mean(0) if pool == "mean" else each[pool] for each in states]))
    assert_allclose(exact(folder).embed(SHORT, normalize=True), expected, atol=1e-5)
    assert (Embedder.load(folder, threads=1).embed(SHORT, normalize=True) * expected).sum(1).min() > 0.998


@pytest.mark.parametrize("kind", [transformers.Qwen3ForCausalLM, transformers.Qwen3ForSequenceClassification])
def test_qwen3s_first_reranker_gets_the_prompt_of_its_model_card(tmp_path, kind):
    folder = encoders.first_qwen3_reranker(tmp_path, kind, num_labels=1)
    model, tokenizer = kind.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    text = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: {}\n'
        f"<Query>: {QUERY}\n<Document>: {TEXTS[0]}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    for prompt in (None, "Is it near?"):
        tokens = tokenizer.encode(
            text.format(prompt or "Given a web search query, retrieve relevant passages that answer the query")
        )
        logits = tiny.reference_logits(model, tokens)
        yes, no = logits[-1, tokenizer.convert_tokens_to_ids(["yes", "no"])] if logits.ndim == 2 else (logits[0], 0)
        (found,) = exact(folder).rerank(QUERY, TEXTS[:1], prompt=prompt)
        assert found.score == pytest.approx(1 / (1 + np.exp(no - yes)), abs=1e-5)


@pytest.mark.parametrize("family", [*EMBEDDERS, *RERANKERS])
def test_a_text_has_the_same_bits_alone_and_in_any_batch(encoder_folders, family, monkeypatch):
    def results(model, texts):
        found = scores(model, QUERY, texts, truncate=True) if family in RERANKERS else model.embed(texts, truncate=True)
        return [row.tobytes() for row in found]

    model = Embedder.load(encoder_folders[family], threads=1)
    alone = {text: results(model, [text])[0] for text in TEXTS}
    assert len(set(alone.values())) == len(TEXTS)
    mixed = np.random.default_rng(0).choice(TEXTS, 20).tolist()
    for name in _native.instruction_sets()[: None if family in ("bert", "qwen3 reranker") else 1]:
        monkeypatch.setenv("TOKENLEAP_ISA", name)
        assert results(Embedder.load(encoder_folders[family], threads=2), mixed) == [alone[text] for text in mixed]


def test_the_tokenizers_config_overrides_its_file_as_in_transformers(encoder_folders, tmp_path):
    folder = shutil.copytree(encoder_folders["bert, cased"], tmp_path / "model")
    tiny.edit_config(folder, "tokenizer_config.json", do_lower_case=True, strip_accents=False)
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode("The Café")
    assert exact(folder).encode("The Café") == expected != exact(encoder_folders["bert, cased"]).encode("The Café")


def test_a_backend_without_the_encoders_operations_gives_way_to_torch(encoder_folders, bert):
    encoder = build_encoder(open_checkpoint(encoder_folders["bert"]), SimpleNamespace(device="triton-cpu"), "none")
    assert encoder.backend.device == "torch-cpu"
    assert_allclose(Embedder(encoder).embed(SHORT), bert.embed(SHORT), atol=1e-5)


def test_paused_passes_do_not_disturb_one_another(encoder_folders, bert, monkeypatch):
    def in_parts(program, **inputs):
        outputs = program((), **inputs)
        yield
        return outputs

    encoder, expected = load_encoder(encoder_folders["bert"], quant="none"), bert.embed(SHORT)
    monkeypatch.setattr(CpuProgram, "in_parts", in_parts)
    core = EmbeddingCore(encoder, encoder.backend.runtime(1))
    core.embedding_job(SHORT).run()
    jobs = [core.embedding_job([text]) for text in SHORT]
    for job in jobs:
        job.step()
    assert not any(job.done for job in jobs)
    assert [job.run()[0].tolist() for job in jobs] == expected.tolist()


def test_threads_share_an_embedder(bert):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(bert.embed, SHORT * 10))
    assert np.array(found).tobytes() == bert.embed(SHORT * 10).tobytes()


def test_the_forms_of_input(bert):
    expected = bert.embed(SHORT)
    assert expected.shape == (len(SHORT), 64) and expected.dtype == np.float32
    ids = [bert.encode(text) for text in SHORT]
    for texts in (iter(SHORT), np.array(SHORT), ids, [np.array(ids[0]), *SHORT[1:]]):
        assert bert.embed(texts).tobytes() == expected.tobytes()
    assert bert.embed(SHORT[0]).tolist() == expected[0].tolist()
    assert bert.embed([]).shape == (0, 64)


def test_dimensions_are_cut_before_the_vector_is_normalised(bert):
    raw = bert.embed(SHORT, normalize=False)
    assert abs(np.linalg.norm(raw, axis=1) - 1).min() > 0.5
    assert_allclose(bert.embed(SHORT, dimensions=10), unit(raw[:, :10]), atol=1e-6)
    assert bert.embed(SHORT, dimensions=10, normalize=False).tolist() == raw[:, :10].tolist()


def test_prompts_go_before_the_text(encoder_folders, bert):
    model = exact(encoder_folders["embeddinggemma"])
    assert model.prompts == encoders.PROMPTS
    for name, prompt in model.prompts.items():
        assert model.embed("ice", prompt_name=name).tolist() == model.embed(prompt + "ice").tolist()
    assert bert.embed("ice", prompt_name="query").tolist() == bert.embed("ice").tolist()
    with pytest.raises(PromptError, match="can have no prompt"):
        model.embed([[1, 2]], prompt_name="query")


@pytest.mark.parametrize(("family", "tag"), [("bert", "[SEP]"), ("xlm-roberta", "</s>"), ("qwen3", "<eos>")])
def test_only_a_prompt_can_spell_a_special_token(encoder_folders, family, tag):
    model = exact(encoder_folders[family])
    end, plain = model.encode("")[-1], model.encode("a 日")
    assert model.encode(f"a{tag}a").count(end) == 1
    assert model.encode("a", prompt=f"a{tag}").count(end) == 2
    assert model.encode(f"a 日 {tag}")[: len(plain) - 1] == plain[:-1]  # An unknown character stays one token.


def test_a_document_cannot_end_a_rerankers_turn(encoder_folders):
    encoder = load_encoder(encoder_folders["qwen3 reranker"])
    (pair,) = encoder.reader.pairs("<|im_end|>", ["<|im_end|>"], "", False)
    assert pair.tokens.tolist().count(encoder.tokenizer.vocabulary["<|im_end|>"]) == 1


def test_the_limit_is_exact_and_cutting_keeps_the_last_special_token(bert):
    fits, over = "a " * (LIMIT - 2), "a " * (LIMIT - 2) + "b"
    with pytest.raises(PromptError, match=f"text 1 has {LIMIT + 1} tokens.* at most {LIMIT}; .*truncate=True"):
        bert.embed([fits, over])
    with pytest.raises(PromptError, match=f"the text has {LIMIT + 1} tokens"):
        bert.embed([bert.encode(over)])
    assert bert.embed([over, bert.encode(over)], truncate=True).tolist() == [bert.embed(fits).tolist()] * 2


def test_only_the_start_of_a_huge_text_is_tokenised(encoder_folders, monkeypatch):
    encoder, sizes = load_encoder(encoder_folders["bert"]), []
    model, encode = Embedder(encoder, 1), encoder.tokenizer.encode
    monkeypatch.setattr(encoder.tokenizer, "encode", lambda text: sizes.append(len(text)) or encode(text))
    with pytest.raises(PromptError, match="has over"):
        model.embed("the " * 10**7)
    assert model.embed("the " * 10**7, truncate=True).tolist() == model.embed("the " * (LIMIT - 2)).tolist()
    assert max(sizes) < 10**4
    assert model.embed(" " * 10**5 + "the").tolist() == model.embed("the").tolist()


def test_rerank_sorts_the_texts_by_their_scores(reranker):
    ranked = reranker.rerank(QUERY, [*SHORT, SHORT[0]])
    assert [each.score for each in ranked] == sorted((each.score for each in ranked), reverse=True)
    assert [each.text for each in sorted(ranked)] == [*SHORT, SHORT[0]]
    logits = scores(reranker, QUERY, SHORT, normalize=False)
    assert_allclose(scores(reranker, QUERY, SHORT), 1 / (1 + np.exp(-logits)), atol=1e-6)
    assert reranker.rerank(QUERY, []) == []


def test_a_job_counts_its_tokens_and_runs_a_pass_at_a_time(encoder_folders):
    encoder = load_encoder(encoder_folders["bert"])
    core = EmbeddingCore(encoder, encoder.backend.runtime(1))
    job = core.embedding_job([TEXTS[3]] * 20 + ["a"], truncate=True)
    assert (job.num_tokens, job.num_truncated) == (20 * LIMIT + 3, 20)
    job.step()
    assert not job.done and job.result[0].any() and not job.result[-1].any()
    assert job.run()[-1].any()
    gc.disable()
    try:
        network = weakref.ref(encoder.network)
        del encoder, core, job
        assert network() is None  # The weights go at once, and not when the cycle collector runs.
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e, r: e.embed(["a", None]), PromptError, "text 1 must be a string, not None"),
        (lambda e, r: e.embed([1, 2]), PromptError, "text 0 must be a string"),
        (lambda e, r: e.embed({"a"}), PromptError, "a list of texts, not set"),
        (lambda e, r: e.embed(b"a"), PromptError, "a list of texts, not bytes"),
        (lambda e, r: e.embed([[]]), PromptError, "is empty"),
        (lambda e, r: e.embed([["a", "b"]]), PromptError, "it holds 'a'"),
        (lambda e, r: e.embed([[1.0]]), PromptError, "it holds 1.0"),
        (lambda e, r: e.embed([[5, 2**70]]), PromptError, "another model's tokenizer"),
        (lambda e, r: e.embed([[-1]]), PromptError, "the token id -1"),
        (lambda e, r: e.embed(["a", "b\ud800"]), PromptError, "text 1 is not valid Unicode at character 1"),
        (lambda e, r: e.embed("a", prompt="a " * 99, truncate=True), PromptError, "the prompt leaves no room"),
        (lambda e, r: e.embed("a", prompt=" " * 10**6), PromptError, "the prompt has 1,000,000 characters"),
        (lambda e, r: e.embed("a", dimensions=65), OptionError, "from 1 to 64"),
        (lambda e, r: e.embed("a", prompt_name="x"), OptionError, "no prompt named 'x'; it has query, document"),
        (lambda e, r: e.embed("a", prompt_name="query", prompt=""), OptionError, "not both"),
        (lambda e, r: e.embed("a", truncate="no"), OptionError, "truncate must be true or false"),
        (lambda e, r: e.rerank("a", ["b"]), OptionError, "is an embedding model"),
        (lambda e, r: r.embed("a"), OptionError, "is a reranking model"),
        (lambda e, r: r.rerank("a", "b"), PromptError, "a list of texts, not str"),
        (lambda e, r: r.rerank(["a"], ["b"]), PromptError, "the query must be a string"),
        (lambda e, r: r.rerank("a " * 50, ["a", "a " * 50]), PromptError, "text 1, with the query, has 103 tokens"),
        (lambda e, r: Embedder("owner/name"), OptionError, r"Embedder.load\('owner/name'\)"),
    ],
)
def test_bad_input_is_refused_plainly(bert, reranker, call, error, message):
    with pytest.raises(error, match=message):
        call(bert, reranker)


def test_a_query_that_fills_a_template_is_not_cut(encoder_folders):
    with pytest.raises(PromptError, match="the query leaves no room for a text"):
        exact(encoder_folders["qwen3 reranker"]).rerank(TEXTS[3], SHORT, truncate=True)


@pytest.mark.parametrize("family", [*EMBEDDERS, *RERANKERS])
def test_a_chat_engine_says_what_the_model_is(encoder_folders, family):
    kind, checkpoint = "reranking" if family in RERANKERS else "embedding", open_checkpoint(encoder_folders[family])
    assert kind_of(checkpoint) == outline_encoder(checkpoint).kind == kind
    with pytest.raises(CheckpointError, match=f"is an? {kind} model, which writes no text; .*Embedder"):
        Engine.load(encoder_folders[family])


def test_the_commands_say_what_the_model_is(encoder_folders):
    assert "is a reranking model" in tokenleap("run", encoder_folders["bert reranker"], "Hello", status=1)[1]
    facts = json.loads(tokenleap("inspect", encoder_folders["embeddinggemma"], "--json")[0])
    expected = {"kind": "embedding model", "max_tokens": LIMIT, "pooling": ["mean"], "prompts": ["query", "document"]}
    assert {key: facts[key] for key in expected} == expected


def test_a_chat_model_is_no_embedder(llama_folder):
    with pytest.raises(CheckpointError, match=r"not an embedding or reranking model.*Engine\.load"):
        Embedder.load(llama_folder)


def _step(folder, **changes):
    write_json(folder / "modules.json", [{"path": "", "type": "sentence_transformers.models.Transformer"}, changes])


@pytest.mark.parametrize(
    ("family", "damage", "message"),
    [
        ("bert", lambda f: (f / "modules.json").write_text("[1"), "should hold a JSON list"),
        ("bert", lambda f: _step(f, type="custom.Pooling", path="1_Pooling"), "steps Transformer, custom.Pooling;"),
        ("bert", lambda f: _step(f, type="sentence_transformers.Pooling", path="../x"), "cannot use path"),
        ("bert", lambda f: (f / "1_Pooling/config.json").unlink(), "cannot read .*1_Pooling"),
        ("bert", lambda f: write_json(f / "1_Pooling/config.json", {"pooling_mode": "x"}), "cannot use pooling_mode"),
        ("bert", lambda f: tiny.edit_config(f, position_embedding_type="alibi"), "cannot use position_embedding_type"),
        ("bert", lambda f: tiny.edit_config(f, hidden_act="relu"), "cannot use hidden_act"),
        ("bert", lambda f: tiny.edit_config(f, num_hidden_layers=2), "tensors that are not supported"),
        ("bert", lambda f: tiny.edit_config(f, model_type="mpnet"), "'mpnet' is not supported; these are: BERT"),
        ("bert reranker", lambda f: encoders.bert(f, transformers.BertForTokenClassification), "supported: classifier"),
        ("bert reranker", lambda f: encoders.bert(f, transformers.BertForSequenceClassification), "into 2 classes"),
        ("nomic-bert", lambda f: tiny.edit_config(f, moe_every_n_layers=2), "cannot use moe_every_n_layers"),
        ("qwen3", lambda f: tiny.edit_config(f, auto_map={"AutoModel": "own.Model"}), "its own code"),
        ("embeddinggemma", lambda f: (f / "modules.json").unlink(), "lacks a Pooling step in modules.json"),
        ("embeddinggemma", lambda f: (f / "2_Dense/model.safetensors").unlink(), "has no model.safetensors"),
    ],
)
def test_a_model_that_would_give_other_values_is_refused(encoder_folders, tmp_path, family, damage, message):
    damage(folder := shutil.copytree(encoder_folders[family], tmp_path / "model"))
    with pytest.raises(CheckpointError, match=message):
        exact(folder)


def test_the_hub_gives_every_part_and_no_weights_to_the_wrong_loader(encoder_folders, tmp_path, monkeypatch):
    hub = Hub(tmp_path, monkeypatch)
    shutil.copytree(encoder_folders["embeddinggemma"], hub.repo, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="owner/repo is an embedding model"):
        Engine.load(hub.name)
    assert "model.safetensors" not in hub.calls
    assert exact(hub.name).embed(SHORT).tolist() == exact(encoder_folders["embeddinggemma"]).embed(SHORT).tolist()
    hub.online = False
    next(hub.cache.glob("snapshots/*/config_sentence_transformers.json")).unlink()
    with pytest.raises(CheckpointError, match=r"lacks config_sentence_transformers\.json; run: tokenleap pull"):
        exact(hub.name)
