"""Turns a recorded pass into launches. No split of a sum is chosen from the number of rows."""
