"""What a run tells the person at the terminal, with no secret in it."""
