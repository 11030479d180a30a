"""Every family against transformers on both backends, and its caches under trees, windows and snapshots."""

import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support import families, tiny
from support.families import DEVICES, FAMILIES, WINDOW, assert_close
from support.passes import Sequence, logits_of, path_to
from support.scripted import GREEDY, Scripted, plain

from tokenleap import Engine, load_model
from tokenleap.models.runner import NORMED, SequenceInput

TEXT = tiny.some_tokens(70)
SNAPSHOTTED = ["mistral", "qwen3_5", "gemma4"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny.save_model(tmp_path_factory.mktemp("family"), families.reference(name)) for name in FAMILIES}


def assert_same(ours, theirs, device):
    assert_array_equal(ours, theirs) if device == "cpu" else assert_close(ours, theirs, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_states_match_transformers(folders, family, device):
    with families.half_precision_cache():
        expected = families.reference(family)(torch.tensor([TEXT]), output_hidden_states=True)
    states = dict(enumerate(expected.hidden_states[:-1])) | {NORMED: expected.hidden_states[-1]}
    model = load_model(folders[family], quant="none", device=device)
    whole = Sequence(model, capture=list(states))
    assert_close(whole.feed(TEXT, len(TEXT)), expected.logits[0], device)
    for index, state in states.items():
        assert_close(whole.states[index], state[0], device)
    for chunk in (1, 13):
        assert_close(Sequence(model, max_pending=chunk).feed(TEXT, chunk), expected.logits[0], device)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_is_the_same_bits_in_any_pass(folders, family):
    model = load_model(folders[family], quant="q4_0")
    alone = logits_of(model, TEXT, chunk=1)
    for rows in (2, 3, 4, 5, 8, 17, 70):
        assert_array_equal(Sequence(model, 1 + rows % 3, max_pending=rows).feed(TEXT, rows), alone)
    runner = Sequence(model, threads=2).runner
    together = runner.run([SequenceInput.chain(runner.new_cache(100), TEXT[:n], n) for n in (40, 3, 21)]).logits
    assert_array_equal(together, np.concatenate([alone[:n] for n in (40, 3, 21)]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_is_kept_of_a_tree_the_rest_leaves_no_trace(folders, family, device):
    """Trees of every size down to no draft, with nothing, a trunk or a side branch kept, over several windows."""
    model, rng = load_model(folders[family], quant="none", device=device), random.Random(1)
    sequence, text, seen = Sequence(model, max_pending=9), [], []
    while len(text) < 4 * WINDOW:
        size = rng.choice([1, 1, 4, 9])
        parents = [-1] + [rng.randrange(max(0, node - 3), node) for node in range(1, size)]
        tokens, cut = tiny.some_tokens(size, seed=rng.randrange(999)), rng.randrange(size)
        logits = [sequence.pend(tokens[part], parents[part]) for part in (slice(cut), slice(cut, None)) if tokens[part]]
        path = path_to(rng.randrange(-1, size), parents)
        sequence.cache.keep(path)
        text += [tokens[node] for node in path]
        seen.append(np.concatenate(logits)[path])
    assert_same(np.concatenate(seen), logits_of(model, text), device)


@pytest.mark.parametrize("family", SNAPSHOTTED)
def test_a_rejection_at_every_offset_across_the_window(folders, family):
    model = load_model(folders[family])
    expected = plain(model, TEXT[:9], 3 * WINDOW).tokens
    for period in range(1, WINDOW + 3):
        script = Scripted(TEXT[:9] + expected, lambda position, n=period: position % n == 0, decoy=period % 2)
        engine = Engine(model, script, schedule="tree", max_draft=6, batch=4, threads=1)
        result = engine.generate(TEXT[:9], max_tokens=3 * WINDOW, sampling=GREEDY)
        assert result.tokens == expected
        assert result.stats.accepted > 0 or period == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", SNAPSHOTTED)
def test_a_snapshot_brings_back_what_was_overwritten(folders, family, device):
    model = load_model(folders[family], quant="none", device=device)
    sequence, other = Sequence(model, max_pending=8), [*TEXT[:27], *TEXT[:20]]
    sequence.feed(TEXT[:25], 8)
    sequence.cache.snapshot()
    sequence.feed(TEXT[25:], 8)
    for text, kept in ((other, 25), (other[:26], 25), (other[:20], 0)):
        assert sequence.cache.reuse(text) == kept
        assert_same(sequence.feed(text[kept:], 8), logits_of(model, text)[kept:], device)


@pytest.mark.parametrize("family", SNAPSHOTTED)
def test_a_second_turn_reuses_the_first_although_the_template_rewrites_its_end(tmp_path, family):
    tiny.save_model(tmp_path, families.reference(family))
    thinking = tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    tiny.edit_config(tmp_path, "tokenizer_config.json", chat_template=thinking)
    model = load_model(tmp_path)
    first = [{"role": "user", "content": "a question that is longer than the window " * 4}]
    second = [*first, {"role": "assistant", "content": "yes"}, {"role": "user", "content": "why?"}]
    engine = Engine(model, "none", threads=1)
    engine.generate(first, max_tokens=200, sampling=GREEDY)
    result = engine.generate(second, max_tokens=20, sampling=GREEDY)
    assert result.stats.cached_tokens >= len(model.template.encode(first, add_generation_prompt=False))
    assert result.tokens == plain(model, second, 20).tokens
