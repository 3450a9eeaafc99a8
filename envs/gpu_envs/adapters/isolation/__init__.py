"""Keeps what a simulator does to its process from the learner, and from the simulator's other copies."""
