"""What a rank holds of each parameter, and what other code sees in its place."""
