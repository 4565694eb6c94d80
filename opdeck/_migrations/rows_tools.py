"""The rows for optimizers and file transfers."""

ROWS = {
    "opdeck.io._files.AsyncFiles": "opdeck.io:AsyncFiles",
    "opdeck.io._memory.locked_empty": "opdeck.io:locked_empty",
    "opdeck.optim._adagrad.FusedAdagrad": "opdeck.optim:FusedAdagrad",
    "opdeck.optim._adam.FusedAdam": "opdeck.optim:FusedAdam",
    "opdeck.optim._adam.FusedAdamW": "opdeck.optim:FusedAdamW",
    "opdeck.optim._lamb.FusedLamb": "opdeck.optim:FusedLamb",
    "opdeck.optim._lion.FusedLion": "opdeck.optim:FusedLion",
}
