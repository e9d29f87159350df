"""A chain of dense layers: its forward and backward passes, over arrays that its caller owns."""
