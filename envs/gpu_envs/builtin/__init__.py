"""The environments that come with GatherRL, all batched in torch."""
