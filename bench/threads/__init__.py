"""How the kernels share the cores with other work."""
