"""The training data: prompts, text that the target generates for them, and its storage on disk."""
