"""Who runs next. Everything here is pure: no lock, clock, thread or I/O. Times are passed in, in microseconds."""
