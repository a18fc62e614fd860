"""Puts a rank of `jobs.run` on a machine of its own, as far as the job can tell."""

import socket
from typing import NamedTuple

from tests.jobs import Fault


class OnAnotherHost(NamedTuple):
    """It is passed as the fault, and may bring one along."""

    fault: Fault | None = None
    rank: int = 1

    def install(self):
        socket.gethostname = lambda: "another"
        if self.fault:
            self.fault.install()
