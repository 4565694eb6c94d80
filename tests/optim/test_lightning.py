import lightning
import pytest
import torch

from opdeck.optim import FusedAdamW


class Regression(lightning.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.layer, self.optimizer = torch.nn.Linear(8, 1), optimizer

    def training_step(self, batch, _):
        return (self.layer(batch) - 100).square().mean()  # large, so that every step is clipped

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=0.1, eps=0.1)  # eps makes the norm count


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
def test_clipped_training_follows_torchs_optimizer(precision, tmp_path):
    def trained(optimizer, clip):
        torch.manual_seed(0)
        model, batches = Regression(optimizer), torch.randn(5, 4, 8)
        options = {"precision": precision, "gradient_clip_val": clip, "default_root_dir": tmp_path}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, **options)
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
        return model.layer.weight

    ours = trained(FusedAdamW, 1)
    torch.testing.assert_close(ours, trained(torch.optim.AdamW, 1))
    assert (ours - trained(FusedAdamW, None)).abs().max() > 0.01
