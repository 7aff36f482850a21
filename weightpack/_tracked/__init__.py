"""Keras and TensorFlow objects, which track their variables through attributes.

Nothing here imports a framework: each is reached through the objects that it made.
"""
