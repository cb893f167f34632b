"""What a network holds as it trains: parameters, progress, and the rules for threads."""
