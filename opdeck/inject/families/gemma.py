"""Gemma 1 to 3."""

from opdeck.quantization.formats.gguf.architecture import Architecture

from .family import Family

GEMMA = Family(
    package="gemma",
    prefix="Gemma",
    gguf=Architecture(name="gemma", model_type="gemma", adds_one_to_norms=True),
)
GEMMA2 = Family(
    package="gemma2",
    prefix="Gemma2",
    gguf=Architecture(
        name="gemma2",
        model_type="gemma2",
        local_rope="shared",
        adds_one_to_norms=True,
        has_post_attention_norm=True,
        sliding_layers="by_pattern",
        default_window=4096,
        default_window_period=2,
        softcaps={"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        depth_scaled_by_width=46,
    ),
)
GEMMA3 = Family(
    package="gemma3",
    prefix="Gemma3",
    gguf=Architecture(
        name="gemma3",
        model_type="gemma3_text",
        local_rope="own",
        adds_one_to_norms=True,
        has_post_attention_norm=True,
        sliding_layers="by_pattern",
        default_window_period=6,
        softcaps={"final_logit_softcapping": 0.0},
        depth_scaled_by_width=62,
    ),
)
