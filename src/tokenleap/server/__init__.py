"""The OpenAI-compatible server. It translates HTTP to requests for the one loop, and their steps back."""
