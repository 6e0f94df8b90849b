"""The program of one env worker: it holds a `LocalPool` and answers calls to it. It never imports JAX."""

import os
import pickle
import sys
import threading
from multiprocessing.connection import Connection

from upswing.core.errors import describe_exception
from upswing.envs.contract import Fault
from upswing.envs.local_pool import LocalPool


def serve(connection: Connection) -> None:
    threading.Thread(target=_exit_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        maker, lanes, layouts = pickle.loads(connection.recv_bytes())
        pool = LocalPool([maker.make() for _ in range(lanes)], layouts)
    except Exception as error:
        connection.send(Fault(f"a worker could not make it: {describe_exception(error)}. Try workers=0."))
        return
    connection.send(None)
    while True:
        method, arguments = connection.recv()
        try:
            reply = getattr(pool, method)(*arguments)
        except Fault as fault:
            reply = fault
        if method == "close":
            return
        connection.send(reply)


def _exit_with_parent(lifeline: int) -> None:
    """The parent never writes to this pipe, so the read returns only when it dies, however it dies."""
    os.read(lifeline, 1)
    os._exit(1)


def main() -> None:
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(1)
