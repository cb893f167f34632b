"""The calls that read a network, from the user's arrays to the results."""
