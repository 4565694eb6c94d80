"""What cannot be found by checking a model, with one file for each family."""
