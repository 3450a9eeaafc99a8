"""The speed of three simulators in each form that a user can give them."""
