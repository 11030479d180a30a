"""Tool calls: how each family of models writes them, how to read them, and how to force them."""
