"""The rows for other objects."""

ROWS = {
    "opdeck.optim._adagrad.FusedAdagrad": "opdeck.optim.adagrad:FusedAdagrad",
    "opdeck.optim._adam.FusedAdam": "opdeck.optim.adam:FusedAdam",
    "opdeck.optim._adam.FusedAdamW": "opdeck.optim.adam:FusedAdamW",
    "opdeck.optim._lamb.FusedLamb": "opdeck.optim.lamb:FusedLamb",
    "opdeck.optim._lion.FusedLion": "opdeck.optim.lion:FusedLion",
}
