"""Environments made of other environments: action chunks, mixtures of tasks, and a pool that moves in lockstep."""
