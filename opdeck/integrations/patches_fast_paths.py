"""The patches for fused blocks and graphs."""

from opdeck._utils.patching import Need, Patch

PATCHES = [
    Patch(
        feature="Skipping padding in SentenceTransformer.encode",
        needs=(Need.QUANTIZED_ENCODER,),
        target="sentence_transformers:SentenceTransformer.encode",
        replacement="opdeck.integrations.sentence_transformers.encoding:encode",
        tested_with="6.3",
    ),
    Patch(
        feature="copy.copy of an injected model",
        needs=(Need.FAST_PATH,),
        target="transformers.modeling_utils:PreTrainedModel.__setstate__",
        replacement="opdeck.integrations.transformers.fast_paths:set_state",
        tested_with="5.17, 5.27",
    ),
]
