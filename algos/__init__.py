"""One standalone script per algorithm. `gatherrl copy NAME` hands you one to edit."""
