"""Outside simulators behind the interface of the built-in environments, with a module for each kind."""
