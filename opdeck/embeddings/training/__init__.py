"""Float tables that their own backward pass updates."""
