"""The graph that a file carries: reading it, and what it says about the model's layers."""
