"""The families of optimizer, and an optimizer's state in one form for every framework."""
