"""Conversations, for any front end: messages and tools become a prompt and a grammar, and the model's output becomes
reasoning, content and tool calls. Start at `prompt.encode_chat`. Nothing here knows HTTP or a protocol's shapes.
"""
