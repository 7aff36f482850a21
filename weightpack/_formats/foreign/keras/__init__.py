"""Keras's own files, with no Keras import."""
