"""What a run learns of its task from random play, and the defaults that follow from it."""
