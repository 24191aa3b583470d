"""Producers on the workers of a Dask cluster.

       the trainer                         | scheduler |        each Dask worker
    DaskPool -> Dispatcher --Request, a task----------------> Host --Ticket--> producer process
       ^         (on the client's loop)    |           |       |                     |
       +-------- a copy <--Reply, and the slot's bytes---------+<------- slot -------+
    Shipment ---the source or the transforms, as plugins----> one copy in shared memory

User code runs in producer processes there as it does here, one for each thread of the worker that
has had a task. In the worker itself it would share `random` and `numpy.random` with other tasks and
with Dask, a crash would take the worker along, and what it imported would stay for good.
"""
