"""Drafters and targets that do as a test says."""

from dataclasses import replace

from tokenleap import Engine, Sampling
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.drafters.protocol import ROOT, Draft, Drafter, DraftPass
from tokenleap.engine.scheduling.profile import Profile

GREEDY = Sampling(temperature=0)


class Scripted(Draft, Drafter):
    """Replays `text` (a prompt and its plain answer), one token a stage, and is wrong where `wrong(position)` says.

    With `decoy`, the right token comes as a second choice after a wrong one. `on_pass` can advance a test's clock.
    """

    name = "scripted"
    relative_cost = 0.05

    def __init__(self, text, wrong=lambda position: False, *, confidence=0.9, decoy=False, depth=None, on_pass=None):
        self.text, self.wrong, self.confidence, self.decoy = text, wrong, confidence, decoy
        self.depth, self.on_pass = depth, on_pass

    def drafter(self, ctx):
        return self

    def propose(self, trees, states):
        (tree,) = trees
        node, start = ROOT, len(tree.token_ids)
        for position in range(start, len(self.text))[: self.depth(start) if self.depth else None]:
            yield DraftPass([[node]], 1, repeats=True)
            if self.on_pass:
                self.on_pass(position)
            token = self.text[position]
            if self.decoy:
                tree.add_proposal(self.name, node, (token + 2) % 256, 0.5)
            token = (token + 1) % 256 if self.wrong(position) else token
            node = tree.add_proposal(self.name, node, token, 0.45 if self.decoy else self.confidence)
            if node is None:
                return


def plain(target, prompt, max_tokens, sampling=GREEDY, **options):
    return Engine(target, draft="none", threads=1).generate(prompt, max_tokens=max_tokens, sampling=sampling, **options)


def with_end_token(target, token):
    return replace(target, tokenizer=Tokenizer(target.tokenizer.core, None, [token]))


def on_a_steady_clock(engine):
    """Gives the scheduler a machine where drafting pays: a pass takes 30 ms, and half a millisecond for each row.

    On the real clock, a tiny target is so quick that the auto schedule rightly verifies nothing.
    """
    loop, milliseconds = engine._core._loop, [0.0]
    run = loop._runner.run

    def clock():
        milliseconds[0] += 0.1
        return milliseconds[0] / 1e3

    def timed(inputs):
        milliseconds[0] += 30 + sum(len(each.tokens) for each in inputs) / 2
        return run(inputs)

    for drafter in loop.drafters:  # a tiny draft is as large as its tiny target
        drafter.relative_cost = min(drafter.relative_cost, 0.05)
    loop._runner.run, loop._clock, loop._scheduler._clock = timed, clock, clock
    loop._scheduler.profile = Profile(loop._scheduler.profile.drafters)  # without what other tests have stored
    return engine


def make_it_say(engine, answer):
    """Whatever the logits, the engine's target picks `answer`, token by token."""

    def pick(logits, row, request):
        return answer[len(request.token_ids) - request.stats.prompt_tokens]

    engine._core._loop._pick = pick
    return engine
