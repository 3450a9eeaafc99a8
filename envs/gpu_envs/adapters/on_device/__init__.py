"""Simulators that are batched in torch already, whose tensors stay on the device."""
