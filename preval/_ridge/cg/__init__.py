"""The solver that forms no Gram matrix: conjugate gradients, with held-out scores from folds."""
