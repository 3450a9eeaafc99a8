"""`gatherrl report`: from run folders to figures and tables."""
