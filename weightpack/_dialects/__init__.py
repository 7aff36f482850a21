"""How each framework names and arranges a model's tensors. No other package reads such names."""
