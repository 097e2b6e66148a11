"""The hooks that watch a PyTorch training loop. Importing this imports torch."""
