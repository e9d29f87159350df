import os

os.environ["KERAS_BACKEND"] = "jax"
os.environ["KERAS_X64_MODE"] = "explicit_x64"
