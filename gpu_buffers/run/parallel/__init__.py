"""More than one of something at a time: ranks, a population's members, and collector threads."""
