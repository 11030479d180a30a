"""Keeps the caches of finished requests for later prompts that start with the same tokens."""
