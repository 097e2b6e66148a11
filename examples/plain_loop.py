"""A plain PyTorch loop with stepscope.   Usage: python plain_loop.py DIR"""

import sys
from pathlib import Path

import torch

import stepscope

directory = Path(sys.argv[1])
model = torch.nn.Sequential(torch.nn.Embedding(256, 64), torch.nn.Linear(64, 256))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
loader = torch.utils.data.DataLoader(torch.randint(256, (80, 32)), batch_size=8)

with stepscope.start(directory, config={"lr": 1e-2}) as run:
    run.watch(model, optimizer)
    for ids in loader:
        loss = torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log({"loss": loss})
    with run.phase("checkpoint"):
        torch.save(model.state_dict(), directory / "model.pt")

recorded = stepscope.load(directory)
steps, losses = recorded.series("loss")
print(f"loss {losses[-1]:.2f} at step {steps[-1]}; {recorded.summary()['tokens']['real']} tokens")
