"""Runs a command so that neither it nor its children can outlive the process that started it.

A process that is killed cannot clean up, and many programs ignore the end of their input or leave children behind.
So this file is started as a script in the command's place. The script leads a new process group, runs the command in
it, and exits once the command or the starter is gone. A watcher that it forks then kills what is left of the group,
even if the script itself was killed.
"""

import os
import signal
import subprocess
import sys
import threading
import time

POLL_SECONDS = 0.2  # How often to look whether the starter is still there.
GRACE_SECONDS = 1.0  # For the command to end by itself, before SIGTERM and again before SIGKILL.
SIGNAL_STATUS = 128  # As in a shell, a command that signal n ended has the status 128 + n.


def tethered(command: list[str], *, linger_seconds: float = 0, print_status: bool = False) -> list[str]:
    """The command line to run in place of `command`. Start it in a new session. Windows gets `command` itself.

    `linger_seconds` is how long its children may go on writing after it has ended by itself. `print_status` puts a
    failure's exit status on standard error, for a starter that cannot see the process.
    """
    if os.name != "posix":
        return command
    options = [str(os.getpid()), str(linger_seconds), str(print_status)]
    return [sys.executable, "-I", "-S", __file__, *options, *command]


def _fork_watcher(linger_seconds: float) -> int:
    """Returns a pipe. The group is killed when it closes: at once, or after lingering if a byte was written."""
    reading, writing = os.pipe()
    if os.fork():
        os.close(reading)
        return writing
    try:
        os.close(writing)
        os.closerange(0, 3)
        ended_by_itself = os.read(reading, 1)
        os.read(reading, 1)  # Returns once the script has exited, so that its exit status is not lost.
        if ended_by_itself:
            time.sleep(linger_seconds)
    finally:
        os.killpg(0, signal.SIGKILL)
    raise AssertionError("The watcher is in the group that it killed.")


def _supervise(starter: int, linger_seconds: float, command: list[str]) -> int | None:
    """Run the command until it, or the starter, is gone. Returns its exit status, if it has ended."""
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    watcher = _fork_watcher(linger_seconds)
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    # The starter must see standard input and output close when the command closes them.
    os.closerange(0, 2)

    waiting = threading.Thread(target=child.wait, daemon=True)
    waiting.start()
    while waiting.is_alive() and os.getppid() == starter and not signals:
        waiting.join(POLL_SECONDS)
    if not waiting.is_alive():
        os.write(watcher, b".")
        return child.returncode

    if not signals:  # A starter that sent SIGTERM has already waited, and has sent it to the whole group.
        waiting.join(GRACE_SECONDS)
        os.killpg(0, signal.SIGTERM)
    waiting.join(GRACE_SECONDS)
    return child.returncode


def _main(arguments: list[str]) -> int:
    starter, linger_seconds, print_status, *command = arguments
    if os.getpgrp() != os.getpid():
        sys.exit("The tether must be started in a new session, because it kills its whole process group.")
    status = _supervise(int(starter), float(linger_seconds), command)
    if status is None:
        return SIGNAL_STATUS + signal.SIGKILL
    if status and print_status == "True":
        print(f"(exit status {status})", file=sys.stderr, flush=True)
    return status if status >= 0 else SIGNAL_STATUS - status


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
