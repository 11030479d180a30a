"""Trains a draft for a target, on text that the target writes. `api.train` is the way in."""
