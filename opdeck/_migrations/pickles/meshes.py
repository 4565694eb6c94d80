"""The device meshes in a tensor-parallel model's pickle, and in its optimizer's state."""


def add_default_field(mesh_class: type, _: str) -> None:
    """It goes on the class, since meshes are unpickled before anything of opdeck's is."""
    mesh_class._preserve_rank_order = False  # type: ignore[attr-defined]
