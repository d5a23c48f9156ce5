"""A worker whose last rank fails as each job tells it to."""

import os
import time

_seats = []


def start(seat):
    _seats.append(seat)


def run(job):
    (seat,) = _seats
    print("a library's remark", flush=True)
    if job != "work" and seat.rank < seat.team.size - 1:
        job = "hang"  # as it would in a collective
    if job == "raise":
        raise RuntimeError("an illegal\nmemory access")
    if job == "die":
        os._exit(7)
    if job == "hang":
        time.sleep(600)
    return {"process": os.getpid()}
