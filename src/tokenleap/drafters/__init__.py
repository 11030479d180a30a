"""Drafters guess the next tokens. `protocol` says what one is; `loading` turns the `draft` option into some."""
