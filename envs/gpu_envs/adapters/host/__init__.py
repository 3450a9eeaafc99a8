"""What the adapters of simulators with NumPy arrays share: stepping copies, reading their results, making tensors."""
