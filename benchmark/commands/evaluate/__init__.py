"""`gatherrl eval`: score policies and controllers, and store the scores for reports."""
