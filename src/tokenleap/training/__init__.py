"""Trains a draft for a target by distillation, on text that the target generates.

`api.train` is the entry point, and `run` has the stages in order: `data`, `initialisation`, `distillation`,
`export`.
"""
