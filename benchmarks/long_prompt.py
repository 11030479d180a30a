"""Prints a suite of one long prompt, for --prompts: a question on the start of some text files.

python benchmarks/long_prompt.py MODEL TOKENS FILE... > long.jsonl
"""

import json
import sys
from pathlib import Path

from tokenleap.checkpoints.checkpoint import open_checkpoint
from tokenleap.checkpoints.text import load_text

QUESTION = "\n\nExplain in detail what the text above is about."
TEMPLATE_TOKENS = 42  # about what the question and a chat template add

if len(sys.argv) < 4:
    sys.exit(__doc__)
tokenizer, _ = load_text(open_checkpoint(sys.argv[1]))
tokens = tokenizer.encode("\n".join(Path(name).read_text("utf-8") for name in sys.argv[3:]))
if len(tokens) < (wanted := int(sys.argv[2]) - TEMPLATE_TOKENS):
    sys.exit(f"those files have only {len(tokens):,} tokens")
print(json.dumps({"task": "long", "prompt": tokenizer.decode(tokens[:wanted]) + QUESTION}))
