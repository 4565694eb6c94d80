"""How a matrix's codes and scales lie in memory, for each kind of kernel."""
