"""Saves a trained draft, measures its speed and writes its model card."""
