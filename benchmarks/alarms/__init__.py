"""Whether real leaks raise an alarm, and healthy runs raise none."""
