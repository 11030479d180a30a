"""What Python callers hold: the engines, and their generations and results. It is a front end to `chat/`."""
