"""The checks that the ranks have the same weights, make the same call and compute the same loss."""
