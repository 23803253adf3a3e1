"""Real workers and servers under random faults, judged from what the actors themselves noted."""
