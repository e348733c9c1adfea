"""Runs a server so that it cannot outlive its client: `python tether.py CLIENT_PID COMMAND ARGUMENT...` (POSIX).

A client that is killed cannot clean up, and many servers ignore the end of their input or leave children behind.
This script leads the server's process group, and ends the whole group once the server or the client is gone.
It imports only the standard library, to start fast.
"""

import os
import signal
import subprocess
import sys
import threading

POLL_SECONDS = 0.2
GRACE_SECONDS = 1.0


def main(client: int, command: list[str]) -> None:
    signalled: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signalled.append(number))
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    try:
        # The client must see the pipes close when the server closes them.
        os.close(0)
        os.close(1)
        life = threading.Thread(target=server.wait)
        life.start()
        while life.is_alive() and os.getppid() == client and not signalled:
            life.join(POLL_SECONDS)
        if not signalled:  # Otherwise the client has already waited, and has signalled the whole group.
            life.join(GRACE_SECONDS)
            os.killpg(os.getpid(), signal.SIGTERM)
        life.join(GRACE_SECONDS)
        if server.returncode:
            print(f"(exit status {server.returncode})", file=sys.stderr, flush=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
