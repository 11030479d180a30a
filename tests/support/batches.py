"""Drives an engine's batch by hand."""

from dataclasses import asdict, replace

from support.scripted import GREEDY
from tokenleap.chat.preparation import prepare
from tokenleap.chat.requests import AnswerOptions, ChatRequest, TextRequest
from tokenleap.engine.batch import Batch
from tokenleap.engine.running import RunningRequest


class Bench:
    def __init__(self, engine, parallel=4, limit=None, **options):
        self.model, self.loop = engine._core.model, engine._core._loop
        self.batch, self.budget = Batch(self.loop, parallel, **options), self.loop.ctx.caches.budget
        self.budget.limit = limit or self.budget.limit
        self.rows_read = 0  # of prompts
        chunks = self.loop._prefill_chunks

        def counted(requests):
            chosen = chunks(requests)
            self.rows_read += sum(len(chunk.tokens) for _, chunk in chosen)
            return chosen

        self.loop._prefill_chunks = counted

    def add(self, prompt, max_tokens=8, sampling=GREEDY, **changes):
        """`changes` are to the front end's request."""
        options = AnswerOptions(max_tokens, asdict(sampling), num_top_logprobs=3)
        asked = ChatRequest(prompt, options) if isinstance(prompt[0], dict) else TextRequest([prompt], options)
        (request,) = prepare(self.model, replace(asked, **changes)).requests
        self.batch.waiting.append(running := RunningRequest(self.model.tokenizer, request))
        return running

    def finish(self):
        while self.batch:
            self.batch.step()

    def run(self, prompt, max_tokens=8, sampling=GREEDY, **changes):
        request = self.add(prompt, max_tokens, sampling, **changes)
        self.finish()
        return request


def running_in(engine):
    """The record of the one request that the engine is running."""
    (request,) = engine._core._batch.running
    return request


def started_in(core):
    """A list that gets the record of each request as the core starts it."""
    requests, attach = [], core._loop.attach
    core._loop.attach = lambda request: (requests.append(request), attach(request))
    return requests


def on_each_job(core, action):
    """Calls `action` with the requests of each job, before it runs."""
    job = core.job
    core.job = lambda requests, *others: (action(requests), job(requests, *others))[1]


def answer_of(request):
    return request.token_ids[request.stats.prompt_tokens :]
