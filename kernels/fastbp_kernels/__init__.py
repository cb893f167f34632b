"""What computes for fastbp. Nothing here is public, and nothing here imports `fastbp`."""
