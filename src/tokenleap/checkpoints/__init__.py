"""Finds checkpoints and reads what they hold: the config, named tensors, the tokenizer and the chat template."""
