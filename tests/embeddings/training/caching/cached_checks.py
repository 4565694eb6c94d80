"""Run by test_cached.py on each backend. `sim` raises if the two streams race."""

import copy
import mmap
import tempfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from embeddings.training.test_trainable import new, request, train
from torch.testing import assert_close

from opdeck.nn import CachedEmbeddingBags, TrainableEmbeddingBags

for rule in ("rowwise_adagrad", "adam"):
    whole, cached = new(rule), CachedEmbeddingBags(new(rule), cache_rows=28)
    coming = cached.prefetch(*request(0, 2))
    for seed in range(25):
        now, coming = coming, cached.prefetch(*request(seed + 1, 2))
        results = cached(now), whole(*request(seed, 2))
        assert_close(results[0].cpu(), results[1])
        for result in results:
            result.sin().sum().backward()
        if seed % 5 == 0:
            cached.prefetch(*request(100 + seed, 1))  # and dropped
    assert_close(cached.state_dict(), whole.state_dict())
    assert cached.misses > 100 and cached.hits > 100

    with pytest.raises(RuntimeError, match="only once"):
        cached(now)
    with pytest.raises(RuntimeError, match=r"table 0 needs 50 rows.*gives it 28"):
        cached(*request(0, 500))
    with tempfile.TemporaryDirectory() as folder:
        dcp.save(cached.state_dict(), checkpoint_id=folder)
        train(cached, range(3), batch=2)
        dcp.load(state := cached.state_dict(), checkpoint_id=folder)
    cached.load_state_dict(state)
    states = [train(module, range(4), batch=2).state_dict() for module in (cached, whole)]
    assert_close(*states)

with tempfile.NamedTemporaryFile() as file:
    torch.save(copy.deepcopy(whole.state_dict()), file.name)
    mapped = new("adam", device="meta")
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        mapped.load_state_dict(torch.load(file.name, mmap=True), assign=True)
    train(CachedEmbeddingBags(mapped, 20), range(6), batch=2).flush()
    assert_close(torch.load(file.name), train(whole, range(6), batch=2).state_dict())

torch.manual_seed(0)
for share in (0.01, 0.1):
    cached = CachedEmbeddingBags(
        TrainableEmbeddingBags([(100_000, 1)], optimizer="sgd"), int(share * 100_000)
    )
    weights = torch.arange(1, 100_001) ** -1.05
    for step, indices in enumerate(weights.multinomial(120 * 1024, True).view(120, -1)):
        if step == 60:
            cached.hits = cached.misses = 0
        cached.prefetch(indices, torch.tensor([0, 1024]))
    print(share, cached.hits / (cached.hits + cached.misses), 1 - cached.misses / (60 * 1024))
