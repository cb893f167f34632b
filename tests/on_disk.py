"""A stand-in for an array on disk, which records what is read of it."""


class Recorded:
    """The least that an array on disk offers."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, []

    def __getitem__(self, rows):
        self.reads.append(range(len(self.array))[rows])
        return self.array[rows]

    def __setitem__(self, rows, values):
        self.array[rows] = values
