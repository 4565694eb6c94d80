"""The vision transformer."""

from .family import EncoderLayer, Family

VIT = Family(
    package="vit",
    prefix="ViT",
    encoder_layer=EncoderLayer(
        attention="attention",
        projections=("q_proj", "k_proj", "v_proj"),
        head_size="head_dim",
        output="attention.o_proj",
        up="mlp.fc1",
        activation="mlp.activation_fn",
        down="mlp.fc2",
        norms=("layernorm_before", "layernorm_after"),
        norms_first=True,
    ),
)
