"""What a network is made of: its blocks, and the plan that follows from them."""
