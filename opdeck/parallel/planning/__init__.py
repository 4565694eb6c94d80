"""Works out how a model is sharded. It changes no model, and needs no process group."""
