"""What the suite of embedding tables measures."""
