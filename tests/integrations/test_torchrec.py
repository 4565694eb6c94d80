import sys

from support import aside, run

SCRIPT = """
import torch, torchrec
from torch.testing import assert_close
from opdeck.nn import NamedEmbeddingBags

for is_weighted, pooling in ((True, "SUM"), (False, "MEAN")):
    configs = [
        torchrec.EmbeddingBagConfig(
            9, width, name, feature_names=features, pooling=torchrec.PoolingType[pooling]
        )
        for name, width, features in (("users", 8, ["user"]), ("goods", 12, ["seen", "bought"]))
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted)
    ours = NamedEmbeddingBags.from_torchrec(theirs, optimizer="sgd", lr=0.1)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for step in range(5):
        lengths = torch.randint(4, (4 * 5,))
        count = int(lengths.sum())
        keys = ["bought", "other", "user", "seen"]
        features = torchrec.KeyedJaggedTensor(
            keys, torch.randint(9, (count,)), torch.rand(count), lengths
        )
        results = ours(features), theirs(features)
        assert results[0].keys() == results[1].keys()
        assert_close(results[0].to_dict(), results[1].to_dict())
        for result in results:
            result.values().sin().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    ours.tables = ours.tables.quantize(32)
    assert_close(ours(features).values(), theirs(features).values())
print("checked")
"""


def test_a_collection_trains_and_serves_as_torchrecs_does():
    assert "checked" in run(sys.executable, "-c", SCRIPT, PYTHONPATH=aside("torchrec")).stdout
