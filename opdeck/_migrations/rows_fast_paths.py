"""The rows for fused blocks and graphs."""

_CONVERTERS = "opdeck._migrations.pickles.fast_paths"

ROWS = {
    "opdeck.inject._attention.AttentionConfig": f"{_CONVERTERS}:AttentionConfig",
    "opdeck.inject._encoders.Encode": f"{_CONVERTERS}:Forward",
    "opdeck.inject._encoders._EncoderLayer": f"{_CONVERTERS}:Forward",
    "opdeck.inject._fusion._Attention": f"{_CONVERTERS}:Forward",
    "opdeck.inject._fusion._DecoderLayer": f"{_CONVERTERS}:Forward",
    "opdeck.inject._fusion._FeedForward": f"{_CONVERTERS}:Forward",
    "opdeck.inject._generation._Generate": f"{_CONVERTERS}:Generate",
    "opdeck.inject._graphed._Apply": f"{_CONVERTERS}:Apply",
    "opdeck.inject._norms.TransformersRMSNorm": f"{_CONVERTERS}:SwappedNorm",
}
