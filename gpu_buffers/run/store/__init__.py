"""The run folder: settings, checkpoints, kept and exported policies, and the upgrade of older folders."""
