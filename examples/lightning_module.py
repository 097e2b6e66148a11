"""A Lightning module with stepscope.   Usage: python lightning_module.py ROOT_DIR"""

import sys

import lightning
import torch

from stepscope.lightning import StepscopeCallback


class Copier(lightning.LightningModule):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Embedding(256, width), torch.nn.Linear(width, 256))

    def training_step(self, ids: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.net(ids).flatten(0, 1), ids.flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


trainer = lightning.Trainer(
    default_root_dir=sys.argv[1], max_epochs=1, callbacks=[StepscopeCallback()]
)
trainer.fit(Copier(), torch.utils.data.DataLoader(torch.randint(256, (80, 32)), batch_size=8))
