"""A fleet of real workers in simulated time, whose threads interleave at every call to the backend."""
