"""How each model family writes a tool call: a parser for its text, and a grammar that forces a valid one."""
