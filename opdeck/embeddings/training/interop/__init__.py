"""What replaces parts of torch once a program has trainable tables. Other calls pass through."""
