"""What users run on their own scripts, simulators and runs, and what those commands share."""
