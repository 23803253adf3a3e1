"""The same job, written for each contender. Only the processes of a fleet import these."""
