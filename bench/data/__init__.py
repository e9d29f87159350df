"""Shuffling and mini-batches."""
