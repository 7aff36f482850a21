"""Runs a graph in NumPy, for inference.

`naming`, `own_ends` and `feeding` find what is fed and what is asked for, and `extracting` gives
the simplified ops in between. `refusals` says which of those can't run, and `program` runs them.
"""
