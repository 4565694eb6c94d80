import pytest
import torch

from opdeck.embeddings.serving import table_batched
from opdeck.op_builder.build import cpp
from opdeck.op_builder.build.isa import runnable_levels
from opdeck.op_builder.selection.technologies import reference_kernel
from opdeck.ops.embedding import EmbeddingBuilder

LEVELS = {level.name: level for level in runnable_levels()}
KERNELS = ["best", *(name for name in ("avx2", "baseline") if name in LEVELS), "reference"]


@pytest.fixture(scope="session")
def kernels():
    """The operator's implementations. "best" goes through the dispatcher."""
    builder = EmbeddingBuilder()
    assert builder.kernel().name == "cpp"
    found = {
        "best": table_batched.lookup,
        "reference": reference_kernel(builder).functions["embedding_lookup"],
    }
    for name in KERNELS[1:-1]:
        kernel = cpp.recipe(builder, LEVELS[name]).candidate().load()
        found[name] = kernel.functions["embedding_lookup"]
    return found


@pytest.fixture(params=KERNELS)
def kernel(request, kernels, monkeypatch):
    """Runs the test's modules on each kernel in turn."""
    monkeypatch.setattr(table_batched, "lookup", kernels[request.param])
    return kernels[request.param]


@pytest.fixture(scope="session")
def random_request():
    def make(module, batch=5, longest=6, dtype=torch.int64, seed=0):
        generator = torch.Generator().manual_seed(seed)
        features = module.feature_table_map
        lengths = torch.randint(longest + 1, (len(features), batch), generator=generator)
        parts = []
        for table, count in zip(features, lengths.sum(1).tolist(), strict=True):
            mapping = module.index_remapping(table)
            limit = module.tables[table].rows if mapping is None else len(mapping)
            parts.append(torch.randint(limit, (count,), generator=generator))
        offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.flatten().cumsum(0)])
        return torch.cat(parts).to(dtype), offsets.to(dtype)

    return make
