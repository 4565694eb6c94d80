"""The rows for transformers' models and files."""

# ruff: noqa: E501

ROWS = {
    "opdeck.inject._inject._keep_ties": "opdeck.inject.injection:_keep_ties",
    "opdeck.inject._inject._save_pretrained": "opdeck.inject.injection:_save_pretrained",
    "opdeck.integrations.transformers._config.QuantizationConfig": "opdeck.integrations.transformers.config:QuantizationConfig",
    "opdeck.integrations.transformers._quantizer.OpdeckQuantizer": "opdeck.integrations.transformers.quantizer:OpdeckQuantizer",
}
