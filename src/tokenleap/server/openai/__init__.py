"""OpenAI's protocol: translates its requests to `chat/` and the engine, and their output to its responses."""
