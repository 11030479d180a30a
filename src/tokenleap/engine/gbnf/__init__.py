"""Translates llama.cpp's GBNF into llguidance's Lark dialect.

llguidance has a translator too, but it changes the language: its lexer is greedy, so `[a-z]+ "s"` can never end. Its
`.` also excludes line ends, and it lacks tokens and some escapes.
"""
