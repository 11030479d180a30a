"""Keeps what was read of earlier texts, in memory and on disk, for later texts that start alike."""
