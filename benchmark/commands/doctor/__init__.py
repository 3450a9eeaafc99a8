"""`gatherrl doctor`: prove and time every script on one machine."""
