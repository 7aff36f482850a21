"""The names in PyTorch's state_dicts and checkpoints."""
