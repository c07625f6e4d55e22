"""The commands of `python -m torch_jit_ops`, other than `bench`."""
