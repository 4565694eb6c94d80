"""The OpenAI API over HTTP. It leaves all work on tensors to the model's thread."""
