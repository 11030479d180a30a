"""One retrieval job through one server: it embeds this manual, reranks what it finds, and answers from the best.

    python benchmarks/retrieval.py [--model MODEL] [SERVE'S FLAGS]

It prints each stage's time, and whether the fact was found and answered. It fails unless most answers are right.
"""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

import numpy as np
from openai import OpenAI

MANUAL = Path(__file__).parents[1] / "docs"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTIONS = {
    "Which environment variable limits the size of the packed weights on disk?": "TOKENLEAP_CACHE_GB",
    "How many slots does a block hold?": "256",
    "Which header names the fields that the server has ignored?": "X-Tokenleap-Ignored",
    "Which flag keeps prefixes on disk?": "--persist-cache",
    "Which route gives Prometheus metrics?": "/metrics",
}
PASSAGE_CHARACTERS, NUM_FOUND, NUM_READ = 400, 20, 3


def passages() -> list[str]:
    """Runs of whole lines, each within one paragraph or table."""
    found = []
    for page in sorted(MANUAL.glob("*.md")):
        for paragraph in page.read_text().split("\n\n"):
            found.append("")
            for line in paragraph.splitlines():
                if len(found[-1]) + len(line) > PASSAGE_CHARACTERS:
                    found.append("")
                found[-1] += f"{line}\n"
    return [text for text in found if len(text) > 40]


@contextmanager
def serving(*arguments: str) -> Iterator[OpenAI]:
    command = [sys.executable, "-m", "tokenleap", "serve", "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            while not (ready := re.search(r"serving on (\S+)", line := server.stderr.readline())):
                if not line or line.startswith("error"):
                    sys.exit(line or "the server has ended")
            Thread(target=server.stderr.read, daemon=True).start()
            yield OpenAI(base_url=f"{ready[1]}/v1", api_key="any")
        finally:
            server.terminate()
            server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    chosen, flags = parser.parse_known_args()
    texts, num_right = passages(), 0
    with serving(EMBEDDER, RERANKER, chosen.model, *flags) as client:
        model = client.models.list().data[-1].id
        started = time.perf_counter()
        reply = client.embeddings.create(model=EMBEDDER, input=texts, extra_body={"truncate": True})
        vectors = np.array([each.embedding for each in reply.data])
        seconds = time.perf_counter() - started
        print(f"embedded {len(texts)} passages, {reply.usage.prompt_tokens:,} tokens, in {seconds:.1f} s")
        for question, fact in QUESTIONS.items():
            started = time.perf_counter()
            query = client.embeddings.create(model=EMBEDDER, input=question).data[0].embedding
            found = [texts[index] for index in np.argsort(-vectors @ query)[:NUM_FOUND]]
            body = {"model": RERANKER, "query": question, "documents": found, "top_n": NUM_READ}
            results = client.post("/rerank", cast_to=object, body=body)["results"]
            best, retrieved = "\n".join(each["document"]["text"] for each in results), time.perf_counter()
            prompt = f"{best}\nAnswer from the text above, in one sentence. {question}"
            messages = [{"role": "user", "content": prompt}]
            answered = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=60)
            answer = answered.choices[0].message.content or ""
            verdict = "not found" if fact not in best else "right" if fact in answer else "found, but answered wrongly"
            num_right += verdict == "right"
            times = f"retrieved in {retrieved - started:.2f} s, answered in {time.perf_counter() - retrieved:.1f} s"
            print(f"{question}\n    {answer}\n    {verdict}; {times}")
    print(f"{num_right} of {len(QUESTIONS)} are right")
    sys.exit(2 * num_right <= len(QUESTIONS))


if __name__ == "__main__":
    main()
