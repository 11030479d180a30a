"""Trains the draft (the student) on the target's stored distributions."""
