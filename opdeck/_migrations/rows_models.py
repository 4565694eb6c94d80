"""The rows for transformers' models and files."""

# ruff: noqa: E501

ROWS = {
    "opdeck.inject._inject._keep_ties": "opdeck._migrations.pickles.models:_keep_ties",
    "opdeck.inject._inject._save_pretrained": "opdeck._migrations.pickles.models:_save_pretrained",
    "opdeck.integrations.transformers._config.QuantizationConfig": "opdeck._migrations.pickles.models:OldQuantizationConfig",
    "opdeck.integrations.transformers._quantizer.OpdeckQuantizer": "opdeck._migrations.pickles.models:OldQuantizer",
}
