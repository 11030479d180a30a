"""Block drafts in the engine: trees, confidence, reuse, batches and failure."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from support import tiny
from support.block_drafts import HIDDEN, RANK, Naive, assert_proposals_match, tokens_to, trees_of
from support.scripted import GREEDY, plain

from tokenleap import DraftError, Engine, Sampling, load_draft, load_model

MODEL = tiny.llama()
PROMPT = tiny.some_tokens(30)
# The half-precision cache moves the engine's scores away from the naive draft's, differently on each processor. Where
# two choices are closer than this, a test accepts either.
ROUNDING = 0.005
DSPARK = {"anchor_predicts": True, "markov": "rnn", "confidence": HIDDEN + RANK}


@pytest.fixture(scope="module")
def exact(llama_folder):
    return load_model(llama_folder, quant="none")


def scores_of(naive):
    return lambda text: partial(naive.scores, MODEL, naive.rows(MODEL, text))


def verified(steps):
    return [[tokens_to(tree, node) for node in nodes] for _, tree, nodes in steps]


@pytest.mark.parametrize("schedule", ["auto", "chain", "tree"])
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=3), Sampling(seed=4, repeat_penalty=1.4, top_k=0)])
@pytest.mark.parametrize("features", [{}, {"dflash2": True}, DSPARK | {"reduced": True}])
def test_the_text_is_that_of_plain_decoding(target, tmp_path, features, sampling, schedule):
    naive = Naive(**features)
    draft = naive.save(tmp_path, naive.deepspec() if naive.markov else naive.zlab())
    result = Engine(target, [draft, "lookup"], schedule=schedule, threads=1).generate(
        PROMPT, max_tokens=20, sampling=sampling
    )
    assert result.tokens == plain(target, PROMPT, 20, sampling).tokens
    assert (
        schedule == "auto" or sum(own.drafted for name, own in result.stats.by_drafter.items() if name != "lookup") > 10
    )


@pytest.mark.parametrize("markov", ["", "vanilla"])
@pytest.mark.parametrize(("width", "temperature", "budget"), [(2, 1.0, 6), (4, 0.4, 20), (8, 2.0, 22)])
def test_a_tree_holds_the_likeliest_paths(exact, tmp_path, markov, width, temperature, budget):
    naive = Naive(block=3, anchor_predicts=True, markov=markov)
    options = {"schedule": "tree", "tree_width": width, "tree_temperature": temperature, "max_draft": budget}
    _, steps = trees_of(Engine(exact, naive.save(tmp_path, naive.deepspec()), threads=1, **options), PROMPT, 8)
    assert_proposals_match(steps, scores_of(naive), temperature)
    text, scores = steps[0][0], scores_of(naive)(steps[0][0])
    paths = [(1.0, text[-1:])]
    for survival, path in paths:
        if len(path) <= 3:
            probabilities, tokens = (scores(path)[0] / temperature).softmax(0).topk(width)
            paths += [(survival * s, [*path, t]) for s, t in zip(probabilities.tolist(), tokens.tolist(), strict=True)]

    def survival_of(path):
        ends = range(1, len(path))
        return math.prod((scores(path[:end])[0] / temperature).softmax(0)[path[end]].item() for end in ends)

    best = sorted((survival for survival, _ in paths), reverse=True)[: budget + 1]
    found = sorted(map(survival_of, set(map(tuple, verified(steps)[0]))), reverse=True)
    assert found == pytest.approx(best, rel=ROUNDING)


def test_a_chain_is_cut_before_the_first_proposal_with_too_little_confidence(exact, tmp_path):
    naive = Naive(**DSPARK)
    draft = naive.save(tmp_path, naive.deepspec())
    whole, gated = (
        trees_of(Engine(exact, draft, schedule="chain", min_confidence=floor), PROMPT, 30)[1][:20] for floor in (0, 0.4)
    )
    lengths = []
    for (text, _, _), paths, kept in zip(whole, verified(whole), verified(gated), strict=True):
        scores = scores_of(naive)(text)
        lengths.append(len(kept) - 1)
        assert kept == paths[: len(kept)]
        assert all(scores(path)[1] > 0.4 - ROUNDING for path in kept[:-1])
        assert kept == paths or scores(kept[-1])[1] < 0.4 + ROUNDING
    assert len(set(lengths)) > 2


def test_min_confidence_has_no_effect_without_the_head_and_max_draft_cuts_the_block(target, tmp_path):
    draft = Naive().save(tmp_path, Naive().zlab())
    whole, cut = (
        verified(trees_of(Engine(target, draft, schedule="chain", **o), PROMPT, 9)[1])
        for o in ({}, {"min_confidence": 1, "max_draft": 2})
    )
    assert len(whole[0]) == 5
    assert cut[:4] == [paths[:3] for paths in whole[:4]]


def test_a_sampled_chain_is_picked_with_the_targets_noise(exact, tmp_path):
    naive = Naive(**DSPARK)
    engine = Engine(exact, naive.save(tmp_path, naive.deepspec()), schedule="chain", tree_temperature=0.5)
    _, steps = trees_of(engine, PROMPT, 12, Sampling(seed=1))
    for text, tree, nodes in steps[:4]:
        scores = scores_of(naive)(text)
        assert len(nodes) == 6
        for node in nodes[1:]:
            path = tokens_to(tree, node)
            rule = tree.request.sampler.sampling_rule(text, path[1:-1])
            best = dict(engine._core._loop.ctx.runtime.rank(scores(path[:-1])[0].numpy()[None], 0, rule, 2))
            assert best.get(path[-1]) == pytest.approx(max(best.values()), rel=ROUNDING)


def test_a_prefix_hit_gives_the_proposals_of_a_cold_start(target, tmp_path):
    naive = Naive(**DSPARK, windows=(9, 0), causal=(True, False))
    engine = Engine(target, naive.save(tmp_path, naive.deepspec()), schedule="tree", max_draft=8)
    cold = trees_of(engine, PROMPT, 10)[1]
    engine.reset()
    engine.generate(PROMPT[:20] + PROMPT, max_tokens=5)
    result, warm = trees_of(engine, PROMPT, 10)
    assert result.stats.cached_tokens == 20
    assert verified(warm) == verified(cold)


def test_sequences_in_a_batch_get_the_proposals_that_they_get_alone(exact, tmp_path):
    naive = Naive(**DSPARK)
    engine = Engine(exact, naive.save(tmp_path, naive.deepspec()), schedule="tree", max_draft=8)
    engine.generate = lambda prompts, **options: engine.generate_batch(prompts, **options)
    _, steps = trees_of(engine, [PROMPT, PROMPT[:5], tiny.some_tokens(90, seed=2)], 6)
    assert len({id(tree.request) for _, tree, _ in steps}) == 3
    assert_proposals_match(steps, scores_of(naive), min_checked=30)


def test_two_drafts_of_one_kind_are_counted_apart(exact, tmp_path):
    naives = {"dflash": Naive(block=3), "dflash2": Naive(block=6)}  # the second "dflash" gets a number
    drafts = [naive.save(tmp_path / name, naive.zlab()) for name, naive in naives.items()]
    result, steps = trees_of(Engine(exact, drafts, schedule="tree", tree_width=2, max_draft=32), PROMPT, 8)
    assert {name for name, own in result.stats.by_drafter.items() if own.drafted} == set(naives)
    text, tree, _ = steps[0]
    for name, naive in naives.items():
        logits = scores_of(naive)(text)(text[-1:])[0]
        np.testing.assert_allclose(logits[list(tree.proposals[0][name])], logits.topk(2).values, atol=ROUNDING)


def test_a_draft_that_is_hardly_ever_right_is_dropped_with_one_warning(target, tmp_path, caplog):
    engine = Engine(target, Naive().save(tmp_path, Naive().zlab()), schedule="chain")
    result = engine.generate(PROMPT, max_tokens=120, sampling=GREEDY)
    assert result.tokens == plain(target, PROMPT, 120).tokens
    assert result.stats.drafted < 60 * 4
    assert ["made for another model" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=1)])
@pytest.mark.parametrize("tensor", ["layers.1.mlp.down_proj.weight", "confidence_head.proj.bias"])
def test_a_draft_that_is_not_finite_is_dropped_with_one_warning(exact, tmp_path, caplog, tensor, sampling):
    naive = Naive(**DSPARK)
    naive.w[tensor][0] = torch.nan
    result = Engine(exact, naive.save(tmp_path, naive.deepspec()), schedule="chain").generate(
        PROMPT, max_tokens=9, sampling=sampling
    )
    assert result.tokens == plain(exact, PROMPT, 9, sampling).tokens
    assert ["not finite" in record.message for record in caplog.records] == [True]


def test_outliers_in_the_captured_states_do_not_blind_a_quantised_draft(target, tmp_path):
    naive = Naive()
    naive.w["fc.weight"][:, 5::32] *= 1e-5
    draft = load_draft(naive.save(tmp_path, naive.zlab()), quant="q8_0")
    backbone = Engine(target, draft)._core._loop.drafters[0]._backbone
    features, embeddings = torch.randn(45, 2 * HIDDEN, generator=torch.Generator().manual_seed(0)).split([40, 5])
    features[:, 5::32] *= 1e5
    context = backbone.new_context()
    backbone.add(context, features.numpy())
    rows = backbone.run([context], embeddings[:, :HIDDEN].numpy().copy()).normed
    np.testing.assert_allclose(rows, naive.backbone(features, embeddings[:, :HIDDEN])[0], atol=0.1)


def test_a_draft_on_another_device_is_refused(target, tmp_path):
    with pytest.raises(DraftError, match="on one device"):
        Engine(target, load_draft(Naive().save(tmp_path, Naive().zlab()), device="torch-cpu"))
