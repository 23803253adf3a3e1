"""What runs inside a worker. `engine` puts the parts together."""
