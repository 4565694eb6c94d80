"""Tables in files, in state dicts and from FBGEMM."""
