"""`python -m torch_jit_ops bench`: `suites` lists cases, a case builds a contest, `timing` runs it, `report` tells."""
