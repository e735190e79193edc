"""A source and a format that evenfeed knows nothing of. The format is that of docs/formats.md."""

import evenfeed
from evenfeed.fetch.reader import Reader
from evenfeed.plan.order import Order
from evenfeed.plan.plan import Layout
from evenfeed.plan.sharding import Sharding
from evenfeed.sources.base import Source


class RotatedOrder(Order):
    name = "rotated"

    def ids(self, epoch, positions):
        return (positions + epoch) % self.length


class Rotated(Source):
    """Reads a dataset in order, starting one sample later in each epoch."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def layout(self, request):
        order = RotatedOrder(len(self), request.seed, request.shuffle)
        return Layout(order, Sharding(), len(self))

    def open(self, order, backend):
        return Reader(self.dataset, backend)


class Text(evenfeed.Format):
    """A sample is a line of UTF-8 text that is not blank."""

    suffixes = (".txt",)

    def __init__(self, block_bytes=2**20):
        self.block_bytes = block_bytes

    def index(self, file):
        start = 0
        while data := file.read(self.block_bytes) + file.readline():
            yield len(self.lines_in(data)), start, file.tell()
            start = file.tell()

    def decode(self, block):
        return [{"text": line} for line in self.lines_in(block.read())]

    def lines_in(self, data):
        lines = (line.decode("utf-8-sig") for line in data.splitlines())
        return [line for line in lines if line.strip()]
