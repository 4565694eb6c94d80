"""What surrounds the layers: DTensors between calls, and plain shards during them."""
