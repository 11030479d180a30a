"""Decoding: `engine` is the API, `loop` the step that everything goes through."""
