"""Trains as a worker with two replicas, with and without their parts of a batch sent ahead."""

from clusters import report
from mirrored import Worker, use_two_replicas
from models import classification, outcome

from keras_sharedfeed.distributed.strategies.mirrored import Replicas

x, y = classification()
use_two_replicas()
worker = Worker()
me, strategy, model_of, part = worker.index, worker.strategy, worker.model_of, worker.part


def arrive(self, parts, batch, stock=Replicas.arrive):
    seen.add(tuple((part[0].device[-5:], len(part[0])) for part in parts.leaves))
    return stock(self, parts, batch)


assert strategy.num_replicas_in_sync == 4
plain = outcome(model_of(), part((x, y), 14))
seen, Replicas.arrive, Replicas.stages = set(), arrive, lambda *_: True
report(f"{me}.json", plain=plain, ahead=outcome(model_of(), part((x, y), 14)))
last = (("CPU:0", 1), ("CPU:1", 1 - me))
assert seen == {(("CPU:0", 4), ("CPU:1", 3)), last}, seen
