"""Drives an engine's batch by hand."""

from support.scripted import GREEDY
from tokenleap.api.engine import parts_of
from tokenleap.engine.batch import Batch


class Bench:
    def __init__(self, engine, parallel=4, limit=None, **options):
        self.processor, self.loop = parts_of(engine)
        self.batch, self.budget = Batch(self.loop, parallel, **options), self.loop.ctx.caches.budget
        self.budget.limit = limit or self.budget.limit
        self.rows_read = 0  # of prompts
        chunks = self.loop._prefill_chunks

        def counted(requests):
            chosen = chunks(requests)
            self.rows_read += sum(len(chunk.tokens) for _, chunk in chosen)
            return chosen

        self.loop._prefill_chunks = counted

    def add(self, prompt, max_tokens=8, sampling=GREEDY, **options):
        request = self.processor.request(self.processor.encode(prompt), max_tokens, sampling, None, **options)
        request.num_top_logprobs = 3
        self.batch.waiting.append(request)
        return request

    def finish(self):
        while self.batch:
            self.batch.step()

    def run(self, prompt, max_tokens=8, sampling=GREEDY):
        request = self.add(prompt, max_tokens, sampling)
        self.finish()
        return request


def answer_of(request):
    return request.token_ids[request.stats.prompt_tokens :]
