"""Everything that leans on Dramatiq's internals. tests/worker/adapter/test_assumptions.py has a test for each."""
