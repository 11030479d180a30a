"""Drafting through text, for a small model whose vocabulary and chat template are not the target's."""
