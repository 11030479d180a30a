"""The routes that llama.cpp's server defines and editors use: filling in the middle, and the tokenizer."""
