"""Its definitions are about to move here."""
