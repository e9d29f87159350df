"""BatchNorm, and the layers and functions built on it."""
