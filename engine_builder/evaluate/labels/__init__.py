"""Reading ground-truth labels, and scoring two models against them."""
