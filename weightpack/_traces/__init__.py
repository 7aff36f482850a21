"""Records what a model's layers take and give, and finds where two such records part."""
