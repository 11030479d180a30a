"""The routes that llama.cpp's server defines: completions, filling in the middle, and the tokenizer."""
