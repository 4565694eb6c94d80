"""What every backend must do: `DS_ACCELERATOR=name pytest --pyargs opdeck.testing.conformance`.

If opdeck is on PYTHONPATH without being installed, `--conformance-json` and xdist also need
`-p _opdeck_pytest`.
"""
