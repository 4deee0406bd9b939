"""Faster ways to compute the same function: compiling, memory, channels-last, folding, the frozen pass."""
