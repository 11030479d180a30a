"""A wrongly wired draft still gives the right text, so these compare its proposals with independent implementations."""

from functools import partial

import pytest
import torch
import transformers
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from support import block_gguf, families, llama_cpp, tiny
from support.block_drafts import (
    HEAD_DIM,
    HIDDEN,
    KV_HEADS,
    MASK,
    RANK,
    Naive,
    assert_proposals_match,
    near_tie,
    trees_of,
)
from support.families import DEVICES
from support.scripted import Scripted, plain

from tokenleap import CheckpointError, DraftError, Engine, load_draft, load_model

MODEL = tiny.llama(max_position_embeddings=4096)
PROMPT = tiny.some_tokens(21)
SLIDING = {"windows": (9, 0), "causal": (True, False)}
DSPARK = {"anchor_predicts": True, "markov": "vanilla", "confidence": HIDDEN + RANK}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA_CONFIG = {
    "architectures": ["Gemma4DSparkModel"],
    "model_type": "gemma4_text",
    "head_dim": 16,
    "num_key_value_heads": 4,
    "global_head_dim": HEAD_DIM,
    "num_global_key_value_heads": KV_HEADS,
    "attention_k_eq_v": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0}
    },
}
GEMMA = DSPARK | {"gemma": True, "own_tables": True, "embedding_scale": 8.0, "rope": {"partial_rotary_factor": 0.25}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "target", MODEL)


@pytest.fixture(scope="module")
def targets(folder):
    return {device: load_model(folder, quant="none", device=device) for device in DEVICES}


def steps_with(target, draft, prompt=PROMPT, length=14):
    """A second drafter gets runs of tokens accepted, side branches among them, as a random draft never would."""
    expected = plain(target, prompt, length).tokens
    helper = Scripted(prompt + expected, lambda position: position % 4 == 0, decoy=True)
    result, steps = trees_of(Engine(target, [draft, helper], schedule="tree", max_draft=16, threads=1), prompt, length)
    assert result.tokens == expected
    assert result.stats.accepted > 3
    return steps


def check(target, draft, naive, **options):
    assert_proposals_match(
        steps_with(target, draft, **options), lambda text: partial(naive.scores, MODEL, naive.rows(MODEL, text))
    )


def package_scores(naive, config):
    oracle = (DFlash2DraftModel if naive.dflash2 else DFlashDraftModel)(transformers.Qwen3Config(**config)).eval()
    oracle.load_state_dict({name + ".weight" * name.endswith("codebook"): values for name, values in naive.w.items()})

    @torch.no_grad()
    def scores_for(text):
        states = MODEL(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        features = torch.cat([states[layer + 1] for layer in oracle.target_layer_ids], -1)[:, -2048:]
        block = MODEL.get_input_embeddings()(torch.tensor([[text[-1]] + [MASK] * (naive.block - 1)]))
        positions = torch.arange(len(text) - 1 - features.shape[1], len(text) - 1 + naive.block)[None]
        rows = oracle(positions, noise_embedding=block, target_hidden=features)

        @torch.no_grad()
        def scores(path):
            row = rows[:, len(path)][None]
            logits = oracle.compute_logits(row, MODEL.lm_head)[0, 0]
            if not naive.dflash2 or near_tie(logits):
                return None if naive.dflash2 else logits, None
            _, candidates, shares = oracle.propose(row, torch.tensor(path[-1:]), MODEL.lm_head, 1.0)
            return torch.zeros(tiny.VOCAB).index_copy(0, candidates[0, 0], shares[0, 0]).log(), None

        return scores

    return scores_for


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("features", "top"),
    [
        ({}, {}),
        (SLIDING | {"biases": True}, {}),
        ({"windows": (9, 9)}, {"is_causal": False}),
        ({"rope": YARN}, {"is_causal": True, "output_multiplier": 0.7, "final_logit_softcapping": 3.0}),
        ({"dflash2": True, "windows": (9, 9)}, {"is_causal": False, "final_logit_softcapping": 5.0}),
    ],
    ids=["full", "sliding", "all sliding", "causal, yarn and capped", "dflash2"],
)
def test_proposals_match_the_dflash_package(targets, tmp_path, device, features, top):
    naive = Naive(**features)
    config = naive.zlab(top)
    assert_proposals_match(steps_with(targets[device], naive.save(tmp_path, config)), package_scores(naive, config))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dflash2", [False, True])
def test_they_still_match_once_the_ring_has_wrapped(targets, tmp_path, device, dflash2):
    naive = Naive(**SLIDING, dflash2=dflash2)
    steps = steps_with(targets[device], naive.save(tmp_path, naive.zlab()), tiny.some_tokens(3700), 8)
    assert_proposals_match(steps[:3], package_scores(naive, naive.zlab()), min_checked=6)


def with_rope(config, rope):
    return config | {"transformer_layer_config": config["transformer_layer_config"] | {"rope_parameters": rope}}


INHERITED = {"rope_theta": 500.0, "partial_rotary_factor": 0.25}
SAFETENSORS = {
    "sinks and scales": (
        {"sinks": True, "value_scale": 0.6, "attention_cap": 1.5, "embedding_scale": 3.0},
        lambda n: n.zlab(attention_value_scale=0.6, attn_logit_softcapping=1.5, input_embedding_scale=3.0),
    ),
    "two rotary bases": (
        {"context_base": 90.0, "rope": {"partial_rotary_factor": 0.5}},
        lambda n: n.zlab(backbone_rotary_base=90.0),
    ),
    "interleaved rotary": ({"interleaved": True, "biases": True}, lambda n: n.zlab({"rope_is_neox_style": False})),
    "use_swa": (
        {"windows": (6, 6), "causal": (True, True)},
        lambda n: n.zlab({"layer_types": None, "sliding_window": None}, use_swa=True, swa_window_size=6, causal=True),
    ),
    "own tables, the embedding captured": ({"own_tables": True, "captured": (-1, 1, 0)}, Naive.zlab),
    "default captured layers": ({"captured": (1,)}, lambda n: n.zlab(target_layer_ids=None)),
    "speculators dflash": (
        SLIDING | {"window_from_anchor": True, "reduced": True, "own_tables": True},
        Naive.speculators,
    ),
    "speculators, not causal": (
        {"windows": (9, 9), "window_from_anchor": True},
        lambda n: n.speculators(sliding_window_non_causal=True),
    ),
    "speculators dspark": (DSPARK | {"reduced": True, "own_tables": True}, Naive.speculators),
    "speculators, anchor skipped": (
        DSPARK | {"anchor_predicts": False},
        lambda n: n.speculators(sample_from_anchor=False),
    ),
    "speculators, layout by count": (
        DSPARK | {"anchor_predicts": False},
        lambda n: n.speculators(speculators_config={"proposal_methods": [{"speculative_tokens": 4}]}),
    ),
    "speculators, rotary keys by layer type": (
        {"window_from_anchor": True},
        lambda n: with_rope(
            n.speculators(), {"full_attention": {"rope_theta": 9.0}, "sliding_attention": {"rope_theta": 500.0}}
        ),
    ),
    "speculators, an inherited partial rotation": (
        {"window_from_anchor": True},
        lambda n: with_rope(n.speculators(), INHERITED),
    ),
    "deepspec, an inherited partial rotation": (DSPARK, lambda n: n.deepspec(rope_parameters=INHERITED)),
    "liquid's": (
        DSPARK | {"interleaved": True},
        lambda n: n.zlab({"architectures": ["Lfm2DSparkDraftModel"], "rope_is_neox_style": False} | n._dspark()),
    ),
    "deepspec, the same in the older form": (DSPARK, lambda n: n.deepspec(partial_rotary_factor=0.25)),
    "trained here with a partial rotation": (
        DSPARK | {"rope": {"partial_rotary_factor": 0.25}},
        lambda n: n.deepspec(tokenleap_format=1),
    ),
    "deepspec without heads": ({"anchor_predicts": True}, Naive.deepspec),
    "vanilla, capped": (DSPARK | {"logit_cap": 2.0}, lambda n: n.deepspec(final_logit_softcapping=2.0)),
    "gated": (DSPARK | {"markov": "gated", "confidence": HIDDEN}, Naive.deepspec),
    "rnn": (DSPARK | {"markov": "rnn"}, Naive.deepspec),
    "confidence alone": (DSPARK | {"markov": "", "confidence": HIDDEN}, Naive.deepspec),
    "confidence before the norm": (
        DSPARK | {"confidence_before_norm": True},
        lambda n: n.deepspec(confidence_head_before_norm=True),
    ),
    "reduced, with the target's head": (DSPARK | {"reduced": True}, Naive.deepspec),
    "gemma": (GEMMA | {"logit_cap": 4.0}, lambda n: n.deepspec(**GEMMA_CONFIG, final_logit_softcapping=4.0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", SAFETENSORS)
def test_safetensors_layouts(targets, tmp_path, device, case):
    features, config = SAFETENSORS[case]
    naive = Naive(**features)
    check(targets[device], naive.save(tmp_path, config(naive)), naive)


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
@pytest.mark.parametrize(
    ("features", "config"),
    [
        ({"embedding_scale": HIDDEN**0.5}, Naive.zlab),
        ({"embedding_scale": 3.0}, lambda n: n.zlab(input_embedding_scale=3.0)),
        ({}, lambda n: n.zlab({"tokenleap_format": 1})),
        ({"own_tables": True}, Naive.zlab),
        ({"window_from_anchor": True}, Naive.speculators),
    ],
    ids=["z-lab's", "stated", "trained here", "own table", "speculators"],
)
def test_only_a_zlab_draft_that_borrows_gemmas_table_scales_it_as_gemma_does(tmp_path, family, features, config):
    model, naive = families.reference(family), Naive(**features)
    target = load_model(tiny.save_model(tmp_path / "target", model), quant="none")
    draft = naive.save(tmp_path / "draft", config(naive) | {"num_target_layers": model.config.num_hidden_layers})
    with families.half_precision_cache():
        steps = steps_with(target, draft)
        assert_proposals_match(steps, lambda text: partial(naive.scores, model, naive.rows(model, text)))


CONV = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_top_k": 6}
GGUF = [
    ("llama.cpp", {"windows": (9, 0), "sinks": True, "value_scale": 0.5}, {"attention.value_scale": 0.5}),
    ("llama.cpp", {"causal": (True, True), "embedding_scale": 2.0}, {"attention.causal": True, "embedding_scale": 2.0}),
    (
        "llama.cpp",
        {"dflash2": True, "logit_scale": 0.5, "logit_cap": 4.0},
        CONV | {"logit_scale": 0.5, "final_logit_softcapping": 4.0},
    ),
    ("llama.cpp", DSPARK | {"reduced": True, "own_tables": True}, {}),
    ("llama.cpp", DSPARK | {"anchor_predicts": False}, {"sample_from_anchor": False}),
    (
        "llama.cpp",
        {"anchor_predicts": True, "rope": {"partial_rotary_factor": 0.5}},
        {"sample_from_anchor": True, "rope.dimension_count": 16},
    ),
    (
        "ik_llama.cpp",
        SLIDING | {"context_base": 90.0},
        {"dflash.backbone_rotary_base": 90.0, "attention.causal": False},
    ),
    ("ik_llama.cpp", DSPARK, {}),
    ("lucebox", SLIDING | {"window_from_anchor": True}, {}),
    ("lucebox", DSPARK | {"anchor_predicts": False}, {}),
    ("lucebox", {"captured": (1, 1, 1)}, {"dflash.target_layer_ids": None, "dflash.n_target_layers": 3}),
]


@pytest.mark.parametrize(("dialect", "features", "keys"), GGUF)
def test_gguf_dialects(targets, tmp_path, dialect, features, keys):
    naive = Naive(**features)
    check(targets["cpu"], block_gguf.write(tmp_path / "draft.gguf", naive, dialect, keys), naive)


@pytest.mark.parametrize(
    ("change", "tensor", "message"),
    [
        ({"alibi": True}, None, "ALiBi"),
        ({}, "layers.0.mlp.up_proj.lora_A.weight", "LoRA"),
        ({}, "aux_hidden_norms.0.weight", "Laguna"),
        ({"model_type": "deepseek_v4"}, None, "DeepSeek-V4"),
        ({}, "layers.1.surprise.weight", "layers.1.surprise.weight"),
        ({"markov_rank": 8}, None, "lacks the tensor markov_head"),
        ({"dflash_config": {"target_layer_ids": [0, 1]}}, None, "mask_token_id"),
        ({"dflash_config": {"target_layer_ids": [0, 1, 2], "mask_token_id": 1}}, None, "3 captured layers"),
        ({"tokenleap_format": 2}, None, "later release"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, change, tensor, message):
    naive = Naive()
    naive.save(tmp_path, naive.zlab(change), **({tensor: torch.ones(HIDDEN)} if tensor else {}))
    with pytest.raises(CheckpointError, match=message):
        load_draft(tmp_path)


def test_a_pickled_mask_vector_is_refused(tmp_path):
    (Naive().save(tmp_path, Naive().zlab()) / "mask_embedding.pt").write_bytes(b"")
    with pytest.raises(CheckpointError, match="pickled mask vector"):
        load_draft(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        ("deepseek4-dflash-draft", {}, "DeepSeek-V4"),
        ("dflash", {"hyper_connection.count": 4}, "DeepSeek-V4"),
        ("dflash", {"attention.max_alibi_bias": 8.0}, "ALiBi"),
        ("dflash-draft", {"dflash.laguna": True}, "Laguna"),
    ],
)
def test_gguf_refusals(tmp_path, architecture, keys, message):
    with pytest.raises(CheckpointError, match=message):
        load_draft(block_gguf.write(tmp_path / "draft.gguf", Naive(), "llama.cpp", keys, architecture))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": 300}, "300 tokens, not 264"),
        ({"num_target_layers": 36}, "36 layers, not 3"),
        ({"target_layer_ids": [0, 3]}, r"captures layers \[0, 3\]"),
        ({"target_layer_ids": [0]}, "128 wide, not 64"),
        ({"mask_token_id": 264}, "mask token"),
    ],
)
def test_a_draft_for_another_model_is_refused(targets, tmp_path, change, message):
    with pytest.raises(DraftError, match=message):
        Engine(targets["cpu"], Naive().save(tmp_path, Naive().deepspec(**change)))


def test_a_markov_head_that_does_not_fit_is_dropped_with_one_warning(targets, tmp_path, caplog):
    naive = Naive(anchor_predicts=True)
    tables = {f"markov_head.markov_w{i}.weight": torch.ones(200, RANK) for i in (1, 2)}
    draft = load_draft(naive.save(tmp_path, naive.deepspec(markov_rank=RANK), **tables), quant="none")
    for _ in range(2):
        check(targets["cpu"], draft, naive)
    assert sum("without its Markov head" in record.message for record in caplog.records) == 1


@pytest.mark.slow
@llama_cpp.needed
def test_files_that_llama_cpps_converter_wrote(folder, targets, tmp_path):
    dflash, dspark, reduced = Naive(), Naive(**DSPARK), Naive(**DSPARK, reduced=True, own_tables=True)
    configs = [
        (dflash, dflash.zlab()),
        (dspark, dspark.deepspec()),
        (reduced, reduced.speculators(architectures=["DSparkDraftModel"], sample_from_anchor=True)),
    ]
    jobs = [
        (naive.save(tmp_path / str(i), config), tmp_path / f"{i}.gguf", "--target-model-dir", str(folder))
        for i, (naive, config) in enumerate(configs)
    ]
    llama_cpp.convert(jobs)
    for (naive, _), (_, path, *_) in zip(configs, jobs, strict=True):
        check(targets["cpu"], path, naive)
