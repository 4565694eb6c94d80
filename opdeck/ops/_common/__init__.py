"""Code that several ops share. A folder whose name starts with an underscore is not an op."""
