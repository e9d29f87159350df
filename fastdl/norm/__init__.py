"""Batch normalization as functions and as a layer, folding it into weights, and standardizing."""
