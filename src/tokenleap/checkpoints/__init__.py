"""Finds checkpoints and reads what they hold: settings, named tensors, the tokenizer and the chat template."""
