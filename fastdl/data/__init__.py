"""Shuffling, gathering rows, and mini-batches."""
