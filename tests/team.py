"""A team's services, as real programs on free loopback ports: PostgreSQL, S3 and workers."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.harness import COMMAND, environment
from tests.outside import program

PASSWORD = "p@ss/word-of-the-team"
ENCODED_PASSWORD = "p%40ss%2Fword-of-the-team"
ACCESS_KEY = "access-key-of-the-team"
SECRET_KEY = "secret-key-of-the-team"
PATIENCE_SECONDS = 90


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def until(condition, what="a condition"):
    """Poll the condition, and return its first true value. Use it for other processes, which can set no event here."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)
    return value


class PostgresServer:
    def __init__(self, folder, durable):
        self._folder = folder
        self._durable = durable
        [self.port] = free_ports(1)
        self._run_as = {}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self._run_as = {"user": "nobody", "cwd": folder}
            shutil.chown(folder, "nobody")
        options = ["--username=team", f"--pwfile={folder}/password", "--auth=scram-sha-256", "--encoding=UTF8"]
        command = [Path(program("initdb")).resolve(), *options, "--no-locale", "--no-sync", folder / "data"]
        subprocess.run(command, check=True, capture_output=True, **self._run_as)

    def url(self, database):
        return f"postgresql://team:{ENCODED_PASSWORD}@127.0.0.1:{self.port}/{database}"

    def start(self):
        import psycopg

        def answers():
            assert self.process.poll() is None, (self._folder / "log").read_text()
            try:
                return query(self.url("postgres"), "SELECT 1")
            except psycopg.OperationalError:
                return False

        command = [Path(program("postgres")).resolve(), "-D", self._folder / "data", "-h", "127.0.0.1", "-k", ""]
        command += ["-p", str(self.port)]
        if not self._durable:
            command.append("-F")  # No fsync.
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stderr=log, **self._run_as)
        until(answers, "PostgreSQL")

    def stop(self):
        """As in a crash: connections are cut, and the next start recovers from the log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(PATIENCE_SECONDS)

    def new_database(self, options=""):
        name = f"d{secrets.token_hex(4)}"
        query(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)


def query(url, sql, *parameters):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, parameters or None)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def postgres_server(*, durable=False):
    pytest.importorskip("psycopg")
    with tempfile.TemporaryDirectory() as folder:
        server = PostgresServer(Path(folder), durable)
        try:
            server.start()
            yield server
        finally:
            server.stop()


class S3Server:
    def __init__(self):
        import boto3

        self.client = boto3.Session().client("s3", "us-east-1", endpoint_url=os.environ["AWS_ENDPOINT_URL"])

    def new_prefix(self):
        return f"s3://team/{secrets.token_hex(4)}"

    def keys(self, url):
        prefix = url.removeprefix("s3://team/") + "/"
        found = self.client.list_objects_v2(Bucket="team", Prefix=prefix).get("Contents", [])
        return sorted(entry["Key"].removeprefix(prefix) for entry in found)


@contextmanager
def s3_server():
    """While it runs, this process's AWS variables lead to it, and to nothing of the developer's or the machine's."""
    pytest.importorskip("obstore")
    weed = program("weed")
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, f"{folder}/absent")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)  # SeaweedFS takes its one identity from these too.
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
        options = {
            **ports,
            **dict.fromkeys(("ip", "ip.bind"), "127.0.0.1"),
            **{f"{part}.localSocket": f"{folder}/{part}.sock" for part in ("s3", "filer")},
            "dir": folder,
            "s3.port.iceberg": 0,
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 16,
        }
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        with Path(folder, "log").open("w") as log, subprocess.Popen(command, stderr=log, cwd=folder) as process:

            def listens():
                assert process.poll() is None, Path(folder, "log").read_text()
                with socket.socket() as probe:
                    return not probe.connect_ex(("127.0.0.1", ports["s3.port"]))

            try:
                until(listens, "SeaweedFS")
                server = S3Server()
                server.client.create_bucket(Bucket="team")
                yield server
            finally:
                process.kill()


@contextmanager
def workers(*homes, **variables):
    """A worker for each home, all ready. Each process has its `id`, and the rest of its standard error as `lines`."""
    with ExitStack() as stack:
        processes = []
        for home in homes:
            env = environment(home, **variables)
            process = subprocess.Popen([*COMMAND, "worker"], env=env, stderr=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        for process in processes:
            _wait_until_ready(process)
            relay = threading.Thread(target=_relay_lines, args=(process,), daemon=True)
            relay.start()
            # Callbacks run last first: the kill ends the relay, which must be over before its pipe is closed.
            stack.callback(relay.join, PATIENCE_SECONDS)
            stack.callback(process.kill)
        yield processes


def _wait_until_ready(worker):
    worker.lines = []
    for line in worker.stderr:
        if line.endswith(" is ready.\n"):
            worker.id = line.split()[1]
            return
        worker.lines.append(line)
    pytest.fail("The worker ended before it was ready:\n" + "".join(worker.lines))


def _relay_lines(worker):
    for line in worker.stderr:
        worker.lines.append(line)
        sys.stderr.write(line)
