"""From a plan to a session, and everything that one run passes through."""
