"""The benchmarks behind `opdeck bench`. Nothing here is public."""

__all__: list[str] = []
