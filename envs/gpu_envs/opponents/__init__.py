"""Sides in a game: who is on which, what plays the others, and how exploitable a policy is."""
