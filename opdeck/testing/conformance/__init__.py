"""What every backend must do: `DS_ACCELERATOR=name pytest --pyargs opdeck.testing.conformance`."""
