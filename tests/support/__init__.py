"""What the tests share: the accuracy rule, the backends, and ways to lay tensors out."""
