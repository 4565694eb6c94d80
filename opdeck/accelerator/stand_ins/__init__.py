"""What serves where a device has no streams, events or generator of its own."""
