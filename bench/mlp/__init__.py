"""Training and prediction with `MLP`."""
