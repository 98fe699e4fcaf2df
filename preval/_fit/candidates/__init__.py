"""Models that are stacked with the calibrated ridge model, where held-out loss supports them."""
