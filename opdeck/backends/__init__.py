"""One folder a backend. Each is found by its name, and imported only when it is considered."""
