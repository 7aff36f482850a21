"""A module for each format. `detection` lists those that we read, and `writing` those we write."""
