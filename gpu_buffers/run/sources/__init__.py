"""The user's code and data behind a run: which files they are, and whether this account trusts them."""
