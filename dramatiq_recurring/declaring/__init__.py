"""From what users write, in options and the jobs file, to the plan that a worker runs."""
