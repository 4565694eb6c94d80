"""What several ops share. It is no op itself, and nor is any folder with an underscore."""
