"""Decoding files into arrays, and storing them. Nothing here imports torch."""
