"""Benchmarks. Every timed request starts from a reset engine, and the contestants take turns."""
