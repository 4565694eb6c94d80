"""What loading and saving share: the files of a model's folder, and how they are replaced."""
