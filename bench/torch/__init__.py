"""`fastdl.torch` beside the PyTorch classes that it replaces."""
