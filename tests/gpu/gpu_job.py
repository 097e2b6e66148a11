"""A small training job on a CUDA device. It needs nothing but torch."""

import torch

import stepscope


class Network(torch.nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.width = width
        layers = (torch.nn.Linear(width, width, bias=False) for _ in range(depth))
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, input_ids, attention_mask):
        hidden = (input_ids * attention_mask / 100).unsqueeze(-1).repeat(1, 1, self.width)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return hidden.square().mean()


class Job:
    def __init__(self, width=512, depth=4, rows=4, length=128):
        torch.manual_seed(0)
        self.network = Network(width, depth).cuda()
        self.optimizer = torch.optim.AdamW(self.network.parameters())
        ids = torch.randint(100, (rows, length))
        self.batch = {"input_ids": ids.cuda(), "attention_mask": torch.ones_like(ids).cuda()}

    def step(self):
        loss = self.network(**self.batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def train(self, run, steps=8):
        for _ in range(steps):
            run.log({"loss": self.step()})

    def summary(self, directory, train=None, **options):
        with stepscope.start(directory, quiet=True, **options) as run:
            run.watch(self.network, self.optimizer)
            (train or self.train)(run)
        return stepscope.load(directory).summary()
