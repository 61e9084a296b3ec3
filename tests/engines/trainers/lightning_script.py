"""A Lightning script, under DDP or with FSDP2 as its manual has it."""

import sys

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))

    def configure_model(self):
        if self.device_mesh is not None:
            for module in *self.layers, self.layers:
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        loss = (self.layers(batch) - batch).square().mean()
        self.print(f"loss: {loss.item()}")
        return loss

    def validation_step(self, batch):
        self.layers(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
sharded = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
trainer = lightning.Trainer(
    strategy=sharded if sys.argv[1] == "fsdp2" else "ddp",
    devices=2,
    max_steps=5,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
data = torch.utils.data.DataLoader(torch.randn(64, 16), batch_size=4)
trainer.fit(Model(), data, data)
