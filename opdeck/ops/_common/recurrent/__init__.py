"""What the ops share that carry a state from token to token, and write it in place."""
