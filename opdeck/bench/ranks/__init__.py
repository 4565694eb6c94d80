"""What the suite on several ranks measures."""
