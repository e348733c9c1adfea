"""A tethered command keeps its output and exit status, and leaves no process behind."""

import subprocess

import pytest

from roma_engine.support.tether import tethered
from tests.toolkits.scripted.support import is_running, until


def start(script, **options):
    command = tethered(["sh", "-c", script], **options)
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.parametrize(("script", "status"), [("true", 0), ("exit 3", 3), ("kill -9 $$", 137)])
def test_the_exit_status_is_passed_on(script, status):
    with start(script) as tether:
        assert tether.wait() == status


def test_a_child_may_finish_writing_after_the_command_has_ended():
    with start("(while kill -0 $PPID 2>/dev/null; do sleep 0.01; done; echo late) &", linger_seconds=5) as tether:
        tether.wait()
        assert tether.stdout.read() == "late\n"


async def test_killing_the_tether_ends_the_command_and_its_children():
    with start("sleep 600 & echo $$ $!; wait", linger_seconds=600) as tether:
        pids = [int(word) for word in tether.stdout.readline().split()]
        tether.kill()
    await until(lambda: not any(map(is_running, pids)))
