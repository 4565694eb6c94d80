"""Ways to choose the codes and scales for a float weight."""
