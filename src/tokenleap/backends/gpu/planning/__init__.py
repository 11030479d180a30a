"""Turns a recorded pass into launches. No tile, split or compile-time argument is chosen from the number of rows."""
