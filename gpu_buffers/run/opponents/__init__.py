"""What `--opponent`, `--team` and `--eval-opponent` do to a run."""
