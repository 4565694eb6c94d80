"""The device meshes in a tensor-parallel model's pickle, and in its optimizer's state."""


def add_default_field(mesh_class: type, _: str) -> None:
    """Sets the default on the class, since meshes are unpickled before any object of opdeck's."""
    mesh_class._preserve_rank_order = False  # type: ignore[attr-defined]
