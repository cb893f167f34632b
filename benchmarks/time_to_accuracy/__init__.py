"""How soon each contender fits a smooth function to a given error, in float64."""
