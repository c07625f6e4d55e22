"""The GEMM kernel for Hopper, in Gluon. `kernel` describes its roles and barriers."""
