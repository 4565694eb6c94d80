"""What cannot be found by checking a model. Each `Family` in a file of this folder counts."""
