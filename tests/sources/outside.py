"""A source that evenfeed knows nothing of. docs/architecture.md shows the same one."""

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
