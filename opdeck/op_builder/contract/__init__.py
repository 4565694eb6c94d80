"""What an op declares, and the rules that hold for a call of any operator."""
