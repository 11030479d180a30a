"""Compares our divergence from an unquantised model with llama.cpp's, on the same quantised files and text.

    python benchmarks/divergence.py LLAMA_PERPLEXITY TEXT UNQUANTISED.gguf QUANTISED.gguf...

llama.cpp's log-probabilities for the unquantised file are the reference for both engines, which if anything favours it.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tokenleap import load_model
from tokenleap.models.runner import ModelRunner, SequenceInput

CONTEXT, CHUNKS = 512, 4


def perplexity(program: str, model: str, *arguments: str) -> str:
    command = [program, "-m", model, "-c", str(CONTEXT), "--chunks", str(CHUNKS), *arguments]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


def our_divergence(path: str, reference: Path, quant: str = "q8_0") -> float:
    """As llama-perplexity defines it: over the second half of each chunk, and the tokens likelier than e^-16."""
    context, vocab, chunks = np.fromfile(reference, "<i4", 3, offset=8).tolist()
    tokens = np.fromfile(reference, "<i4", chunks * context, offset=20).reshape(chunks, context)
    record = np.dtype([("scale", "<f4"), ("floor", "<f4"), ("codes", "<u2", vocab + vocab % 2)])
    stored = np.fromfile(reference, record, offset=20 + tokens.nbytes).reshape(chunks, -1)
    model = load_model(path, quant=quant)
    runner = ModelRunner(model.network, model.backend.runtime(None))
    divergences = []
    for text, rows in zip(tokens, stored, strict=True):
        logits = runner.run([SequenceInput.chain(runner.new_cache(context), text[:-1].tolist(), len(rows))]).logits
        ours = logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
        theirs = (rows["scale"][:, None] * rows["codes"][:, :vocab] + rows["floor"][:, None]).astype(float)
        divergences.append((np.exp(theirs) * (theirs - ours) * (theirs > -16)).sum(1))
    return float(np.mean(divergences))


def main(program: str, text: str, unquantised: str, *quantised: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        reference = Path(folder, "reference")
        perplexity(program, unquantised, "-f", text, "--kl-divergence-base", str(reference))
        for path in quantised:
            report = perplexity(program, path, "--kl-divergence-base", str(reference), "--kl-divergence")
            theirs, ours = float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", report)[0]), our_divergence(path, reference)
            print(f"{Path(path).name}: ours {ours:.6f}, llama.cpp {theirs:.6f}, ratio {ours / theirs:.3f}")
            if (quant := Path(path).stem[-4:].lower()) in ("q4_0", "q8_0"):
                own = our_divergence(unquantised, reference, quant)
                print(f"  our own --quant {quant}: {own:.6f}, ratio {own / theirs:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
