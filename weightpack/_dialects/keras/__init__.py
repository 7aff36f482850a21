"""The names, configurations and structure in Keras's files."""
