"""Every type of weight that the `gguf` package can read, and weights that do not fit in memory."""

from types import SimpleNamespace

import gguf
import numpy as np
import psutil
import pytest
from support import gguf_files, tiny
from support.passes import logits_of

from tokenleap import TokenleapError, load_model
from tokenleap.backends.cpu import _native
from tokenleap.backends.stored import StoredTensor

TEXT = tiny.some_tokens(12)
COMMON = {"Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", "Q2_K", "Q3_K", "IQ2_XS", "IQ3_XXS"}


def random_blocks(kind):
    """Of any bytes, those blocks whose scales happen to give weights of a sane size."""
    blocks = np.random.default_rng(0).integers(0, 256, (4000, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind.name == "NVFP4":  # it has several scales, which would hardly ever all be small
        blocks[:, :4] &= 15
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(sizes > 0.02) & (sizes < 0.3)]


def readable(kind):
    try:
        return gguf.GGML_QUANT_SIZES[kind][0] > 1 and random_blocks(kind) is not None
    except NotImplementedError:
        return False


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    model = tiny.llama(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    return tiny.save_model(tmp_path_factory.mktemp("wide"), model)


@pytest.mark.parametrize("kind", list(filter(readable, gguf_files.Type)), ids=lambda kind: kind.name)
def test_a_type_gives_the_logits_of_its_dequantised_weights(wide_folder, tmp_path, monkeypatch, kind, caplog):
    blocks = random_blocks(kind)

    def encode(values, name, seed):
        picks = np.random.default_rng(seed).integers(len(blocks), size=values.size // gguf.GGML_QUANT_SIZES[kind][0])
        rows = blocks[picks].reshape(len(values), -1)
        return rows if name == kind.name else gguf.dequantize(rows, kind).astype(np.float32).view(np.uint8)

    monkeypatch.setattr(gguf_files, "encode", encode)
    ours, theirs = (
        logits_of(load_model(gguf_files.convert_llama(wide_folder, tmp_path / f"{n}.gguf", n), quant="none"), TEXT)
        for n in (kind.name, "F32")
    )
    assert np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)) < 0.06
    widened = f"{kind.name} weights are widened" in caplog.text
    assert widened == (kind.name not in _native.formats())
    assert not widened or kind.name not in COMMON


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_a_model_too_large_for_the_memory_is_refused_before_a_matrix_is_read(llama_folder, monkeypatch, device):
    shapes, read = [], StoredTensor.read_rows
    monkeypatch.setattr(StoredTensor, "read_rows", lambda *args: shapes.append(args[0].shape) or read(*args))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=50_000, available=40_000))
    with pytest.raises(TokenleapError, match=r"needs \d.* has \d"):
        load_model(llama_folder, device=device)
    assert {len(shape) for shape in shapes} == {1}


def test_a_model_too_large_for_the_free_memory_gets_a_warning(llama_folder, monkeypatch, caplog):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 30, available=40_000))
    load_model(llama_folder)
    assert "is free, so it may be slow or fail" in caplog.text
