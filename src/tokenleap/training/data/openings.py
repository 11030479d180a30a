"""Openings that steer the target's generated prompts to varied tasks. Without them it mostly asks for advice."""

import random
import re

from tokenleap.checkpoints.tokenizer import Tokenizer

# {topic} becomes a random word of the vocabulary, and {n} a random number.
_CHAT = (
    "", "What", "Why does", "How", "Explain how", "Describe the", "Compare", "List five", "Imagine that you are",
    "Write a short story about {topic}", "Write an email to", "Write an article on {topic}", "Draft a plan for",
    "What is the meaning of {topic}", "Tell me about {topic}", "In science, what", "Suppose that",
    "Give me a guide to {topic}",
)  # fmt: skip
_MATHS = (
    "A shop sells {n}", "Maria has {n}", "A train travels {n}", "A farmer plants {n}", "Tom earns ${n}",
    "There are {n}", "A class of {n} students", "Each week, Priya", "A recipe needs {n}", "A tank holds {n}",
    "Solve for x:", "Find the value of", "What is {n}% of", "Sam buys {n}", "A rectangle is {n}",
    "If a worker makes {n}",
)  # fmt: skip
_CODE = (
    "Write a Python function that", "Write a Python function that takes a list of", "Write a Python class for {topic}",
    "Implement a function in Python which, given a string,", "Write a script that", "Write a JavaScript function to",
    "Write an SQL query that", "Complete this function:\n\n```python\ndef {topic}_",
    "Finish the code.\n\n```python\nfrom typing import", "Fix the bug in this code:\n\n```python\ndef {topic}_",
    "Add comments to this code:\n\n```python\nclass", "Refactor this, and show all of the result:\n\n```python\nimport",
    "Explain what this does:\n\n```python\ndef",
)  # fmt: skip
_DOCUMENTS = (
    "Summarise this report.\n\nThe {topic}", "Fix the grammar of this text:\n\nLast week,",
    "Rewrite this more formally:\n\nHi team,", "Proofread the following paragraph:\n\nThe {topic}",
    "Give the key points of this as a list:\n\nOn Monday, the", "Turn these facts into a table:\n\n",
    "Extract the names and dates as JSON:\n\nIn 19",
    "Read the passage and answer the question after it.\n\nPassage: The {topic}", "Make this shorter:\n\nOur company",
)  # fmt: skip
_AFTER_MATHS = (
    "",
    " Show your working.",
    " Think it through step by step.",
    "\nExplain each step, then give the answer.",
)


class Openings:
    def __init__(self, tokenizer: Tokenizer) -> None:
        words = sorted(token[1:] for token in tokenizer.vocabulary if re.fullmatch("[Ġ▁][a-z]{5,}", token))
        self._topics = words or ["nature"]

    def draw(self, rng: random.Random) -> tuple[str, str]:
        """Returns the start of a user's message, and text to append after the target has completed it."""
        group = rng.choice((_CHAT, _MATHS, _CODE, _DOCUMENTS))
        opening = rng.choice(group).format(
            topic=rng.choice(self._topics), n=rng.choice([rng.randint(2, 30), 5 * rng.randint(2, 99)])
        )
        return opening, rng.choice(_AFTER_MATHS) if group is _MATHS else ""
