"""Shows that one graph serves every position of a sequence, or finds the conditions under which."""
