"""A user's network as data: a graph of allowed operators, which a ticket stores instead of code."""
