"""How a process ends early: signals, and simulators that hang or exit."""
