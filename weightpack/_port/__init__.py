"""Writes a graph as a PyTorch model that a person would keep.

ops --trials--> shapes --rules, writer--> steps --grouping--> blocks --classes, printing--> model.py
"""
