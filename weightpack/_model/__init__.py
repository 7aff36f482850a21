"""One description of a model, for a file and for a live one: its layers and its optimizers."""
