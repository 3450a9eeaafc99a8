"""From a command line to a run that may start: flags, the device, and what a script supports."""
