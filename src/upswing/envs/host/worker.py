"""The program of one env worker: it holds a local pool and answers calls to it. It imports no JAX."""

import contextlib
import pickle
from multiprocessing.connection import Connection

from upswing.core.errors import describe_exception
from upswing.envs.contract import Fault


def serve(connection: Connection) -> None:
    job = connection.recv_bytes()
    try:
        make_pool = pickle.loads(job)
        pool = make_pool()
    except Fault as fault:
        connection.send(Fault(f"{fault} That was in a worker process, which workers=0 avoids.", crashed=fault.crashed))
        return
    except Exception as error:
        connection.send(Fault(f"a worker could not make it: {describe_exception(error)}. Try workers=0."))
        return
    connection.send(None)
    with contextlib.closing(pool):
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(pool, method)(*arguments)
            except Fault as fault:
                reply = fault
            connection.send_bytes(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
