"""What a run records as it goes: metrics, its clock, and trackers."""
