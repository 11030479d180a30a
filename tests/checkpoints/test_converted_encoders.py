"""Embedding and reranking models as llama.cpp's converter writes them, against the folders that they came from."""

import json
import subprocess
from dataclasses import replace

import pytest
from numpy.testing import assert_allclose
from support import encoders, llama_cpp
from support.encoders import EMBEDDERS, QUERY, RERANKERS, SHORT, TEXTS, scores

from tokenleap import CheckpointError, Embedder, load_model
from tokenleap.backends import backend_for
from tokenleap.checkpoints.checkpoint import open_checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.checkpoints.text import load_text
from tokenleap.models.encoders.kinds import kind_of
from tokenleap.models.encoders.loading import build_encoder

pytestmark = [llama_cpp.needed, pytest.mark.slow]

XLM_VOCABULARY = llama_cpp.MODELS / "ggml-vocab-nomic-bert-moe.gguf"
SAMPLES = [*SHORT, "ｆｕｌｌ　width ﬁ", " spaces  around ", "<s>[CLS] <eos> </s> [SEP]"]


def exact(path):
    return Embedder.load(path, quant="none", threads=1)


@pytest.fixture(scope="module")
def converted(encoder_folders, tmp_path_factory):
    """For each name, a folder and its file."""
    root, folders = tmp_path_factory.mktemp("converted"), {}
    charsmap = bytes(open_checkpoint(XLM_VOCABULARY).config.get("tokenizer.ggml.precompiled_charsmap"))
    for name, save in (EMBEDDERS | RERANKERS).items():
        is_xlm = name.startswith("xlm")
        folders[name] = save(tmp_path_factory.mktemp("xlm"), charsmap=charsmap) if is_xlm else encoder_folders[name]
    del folders["qwen3 reranker"]  # The converter knows that reranker only in its first form.
    folders["first qwen3"] = encoders.first_qwen3_reranker(tmp_path_factory.mktemp("first"))
    flags = {"embeddinggemma": ["--sentence-transformers-dense-modules"], "8 bits": ["--outtype", "q8_0"]}
    folders = {"no dense": folders["embeddinggemma"], "8 bits": folders["bert"], **folders}
    files = {name: root / f"{index}.gguf" for index, name in enumerate(folders)}
    llama_cpp.convert([(folders[name], files[name], *flags.get(name, [])) for name in files], llama_cpp.ENCODER_DRIVER)
    return {name: (folders[name], files[name]) for name in files}


@pytest.mark.parametrize("family", EMBEDDERS)
def test_a_file_embeds_as_its_folder_does(converted, family):
    folder, file = map(exact, converted[family])
    assert [file.encode(text) for text in SAMPLES] == [folder.encode(text) for text in SAMPLES]
    assert_allclose(file.embed(SAMPLES), folder.embed(SAMPLES, normalize=True), atol=1e-5)
    assert file.max_tokens == {"nomic-bert": 2048, "qwen3": 32768}.get(family, encoders.LIMIT)
    with pytest.raises(CheckpointError, match="is an embedding model, which writes no text"):
        load_model(converted[family][1])


def test_a_quantised_file(converted):
    folder, file = map(exact, converted["8 bits"])
    assert 0.999 < (file.embed(SAMPLES) * folder.embed(SAMPLES)).sum(1).min() < 1 - 1e-6


@pytest.mark.parametrize("family", ["xlm-roberta reranker", "first qwen3"])
def test_a_file_reranks_as_its_folder_does(converted, family):
    folder, file = map(exact, converted[family])
    for prompt in (None, "Is it far? "):
        expected = scores(folder, QUERY, SAMPLES, prompt=prompt)
        assert_allclose(scores(file, QUERY, SAMPLES, prompt=prompt), expected, atol=1e-5)
    with pytest.raises(CheckpointError, match="is a reranking model, which writes no text"):
        load_model(converted[family][1])


@pytest.mark.parametrize(
    ("family", "message"),
    [("bert reranker", "lacks its pooler.*use the safetensors"), ("no dense", "--sentence-transformers-dense-modules")],
)
def test_a_file_that_lacks_a_part_of_its_model_is_refused(converted, family, message):
    with pytest.raises(CheckpointError, match=message):
        exact(converted[family][1])


def rewritten(path, change):
    checkpoint = open_checkpoint(path)
    values, tensors = (
        {change(key): each for key, each in part.items()} for part in (checkpoint.config.values, checkpoint.tensors)
    )
    return replace(checkpoint, config=Config(values, str(path)), tensors=tensors)


def test_a_bert_reranker_whose_file_has_the_pooler(converted):
    folder, file = converted["bert reranker"]
    checkpoint, source = open_checkpoint(file), open_checkpoint(folder).tensors
    pooler = {f"cls.{part}": source[f"bert.pooler.dense.{part}"] for part in ("weight", "bias")}
    whole = Embedder(
        build_encoder(replace(checkpoint, tensors={**checkpoint.tensors, **pooler}), backend_for("cpu"), "none")
    )
    expected = scores(exact(folder), QUERY, TEXTS, truncate=True)
    assert_allclose(scores(whole, QUERY, TEXTS, truncate=True), expected, atol=1e-5)


def test_qwen3s_reranker_as_older_converters_wrote_it(converted):
    """Such a file is a chat model's but for its name."""
    folder, file = converted["first qwen3"]
    checkpoint = open_checkpoint(file)
    keys = dict.fromkeys(["qwen3.pooling_type", "tokenizer.chat_template.rerank"])
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name != "cls.output.weight"}
    older = replace(checkpoint, config=Config(checkpoint.config.values | keys, str(file)), tensors=tensors)
    found = scores(Embedder(build_encoder(older, backend_for("cpu"), "none"), 1), QUERY, SAMPLES)
    assert_allclose(found, scores(exact(folder), QUERY, SAMPLES), atol=1e-5)


def test_embeddinggemma_under_ollamas_names(converted):
    folder, file = converted["embeddinggemma"]
    names = {"gemma-embedding": "gemma3", "dense_2": "dense.0", "dense_3": "dense.1"}
    checkpoint = rewritten(file, lambda key: ".".join(names.get(part, part) for part in key.split(".")))
    checkpoint = replace(checkpoint, config=checkpoint.config.overlaid({"general.architecture": "gemma3"}))
    assert kind_of(checkpoint) == "embedding"
    found = Embedder(build_encoder(checkpoint, backend_for("cpu"), "none")).embed(SAMPLES)
    assert_allclose(found, exact(folder).embed(SAMPLES), atol=1e-5)


@pytest.mark.skipif(not llama_cpp.TOKENIZE.exists(), reason="needs llama-tokenize")
@pytest.mark.parametrize("path", [XLM_VOCABULARY, llama_cpp.MODELS / "ggml-vocab-bert-bge.gguf"], ids=["xlm", "bert"])
def test_the_published_vocabularies_split_as_in_llama_cpp(path):
    text = (
        "  Größe, naïve ﬁ ｆｕｌｌ 日本語のカタカナ。Привет!\n\n\tgetHTTPValue's 1234.5 (a/b) 🦙🦙 العربية unaffable "
    )
    command = [llama_cpp.TOKENIZE, "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    expected = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    assert load_text(open_checkpoint(path))[0].encode(text) == expected[1:-1]
