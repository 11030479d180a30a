"""Decides which draft passes to run and which proposals to verify."""
