"""EAGLE-3 drafts: one layer that goes on, a token at a time, from several of the target's hidden states."""
