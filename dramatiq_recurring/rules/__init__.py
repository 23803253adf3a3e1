"""Every decision, as pure functions of records and a time. No I/O, no clock."""
