"""The rows for fused blocks and graphs."""

ROWS = {
    "opdeck.inject._attention.AttentionConfig": "opdeck.inject.fuse.attention:AttentionConfig",
    "opdeck.inject._encoders.Encode": "opdeck.inject.fuse.encoders:Encode",
    "opdeck.inject._encoders._EncoderLayer": "opdeck.inject.fuse.encoders:_EncoderLayer",
    "opdeck.inject._fusion._Attention": "opdeck.inject.fuse.decoder_blocks:_Attention",
    "opdeck.inject._fusion._DecoderLayer": "opdeck.inject.fuse.decoder_blocks:_DecoderLayer",
    "opdeck.inject._fusion._FeedForward": "opdeck.inject.fuse.decoder_blocks:_FeedForward",
    "opdeck.inject._generation._Generate": "opdeck.inject.decode.generation:_Generate",
    "opdeck.inject._graphed._Apply": "opdeck.inject.fuse.graphed_methods:_Apply",
    "opdeck.inject._norms.TransformersRMSNorm": "opdeck.inject.fuse.norms:TransformersRMSNorm",
}
