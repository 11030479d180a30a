"""The networks that draft from a target's hidden states: block drafts, MTP heads and Gemma 4's assistant."""
