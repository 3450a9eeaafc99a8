"""Open the policy of a run folder, once its code is known to be the user's own."""
