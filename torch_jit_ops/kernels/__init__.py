"""Device code. `arguments` defines what the kernels take; `portable` and `hopper` hold the main loops."""
