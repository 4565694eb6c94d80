"""Lets `opdeck.nn.NamedEmbeddingBags` take the place of TorchRec's collections."""
