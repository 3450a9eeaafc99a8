"""Outside simulators in worker processes, stepped in lockstep or one by one."""
