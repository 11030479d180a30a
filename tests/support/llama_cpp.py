"""llama.cpp's converter and test data, where they are installed: its sources in `src/`, its Python in `venv/`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

HOME = Path(os.environ.get("TOKENLEAP_PEER", Path.home() / ".cache/tokenleap-peer"))
MODELS = HOME / "src/models"
TOKENIZE = HOME / "bin/llama-tokenize"
needed = pytest.mark.skipif(not (HOME / "venv/bin/python").exists(), reason=f"llama.cpp is not in {HOME}")

# One process does all jobs, since importing takes far longer than converting. The converter knows only the published
# vocabularies, so it is told that the tiny one is of GPT-2's kind.
_DRIVER = """
import json, sys
import convert_hf_to_gguf as script
from conversion.base import TextModel
from conversion.llama import LlamaModel
from transformers import AutoTokenizer, PreTrainedTokenizerFast

def write(model, write=TextModel.write):
    model.get_vocab_base_pre = lambda tokenizer: "gpt-2"
    if model.target_model_dir is None:
        model.set_vocab = model._set_vocab_gpt2
    elif getattr(model, "is_eagle3", False):
        model._set_vocab_sentencepiece = model._set_vocab_gpt2
    else:  # a draft, which borrows its target's way of setting it
        LlamaModel.set_vocab = TextModel._set_vocab_gpt2
    write(model)
    type(model).no_mtp = type(model).mtp_only = False

TextModel.write = write
AutoTokenizer.from_pretrained = lambda path, **_: PreTrainedTokenizerFast(tokenizer_file=f"{path}/tokenizer.json")
for sys.argv[1:] in json.loads(sys.argv[1]):
    script.main()
"""
# Encoders keep the converter's own ways with their vocabularies, which it has for each family.
ENCODER_DRIVER = """
import json, sys
import convert_hf_to_gguf as script
from conversion.base import TextModel

TextModel.get_vocab_base_pre = lambda model, tokenizer: "gpt-2"
for sys.argv[1:] in json.loads(sys.argv[1]):
    script.main()
"""


def convert(jobs, driver=_DRIVER):
    """Each job is a folder, a file to write, and flags."""
    jobs = [[str(folder), "--outfile", str(path), "--outtype", "f32", *flags] for folder, path, *flags in jobs]
    command = [HOME / "venv/bin/python", "-c", driver, json.dumps(jobs)]
    done = subprocess.run(
        command, cwd=HOME / "src", capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert done.returncode == 0, done.stderr[-3000:]
