"""Private training inside a framework's own loop, whose loss is one number for a whole batch."""
