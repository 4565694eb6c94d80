"""What an op declares, and the rules for a call of any operator."""
