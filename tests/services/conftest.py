"""A real S3 server on loopback. `make test-services` installs it and runs these tests."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest

from tests.files.conftest import default_caches_are_scratch  # noqa: F401
from tests.support import wait_until

KEYS = {"access_key": "dummy", "secret_key": "dummysecret"}
os.environ.update(
    AWS_ACCESS_KEY_ID=KEYS["access_key"],
    AWS_SECRET_ACCESS_KEY=KEYS["secret_key"],
    AWS_EC2_METADATA_DISABLED="true",
)


def free_ports(count):
    """SeaweedFS also takes each port plus 10000. All of these are below those of clients."""
    found = []
    for port in range(12000 + os.getpid() % 1000 * 8, 22000):
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 10000)),
        ):
            found.append(port)
        if len(found) == count:
            return found
    raise AssertionError("no ports are free")


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.ports = dict(zip(("master", "volume", "filer", "s3"), free_ports(4), strict=True))
        self.endpoint = f"127.0.0.1:{self.ports['s3']}"
        self.process = None

    def start(self):
        weed = shutil.which("weed")
        assert weed, "SeaweedFS is not on the PATH. Run `make test-services`."
        command = [weed, "server", f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += [f"-{name}.port={port}" for name, port in self.ports.items()]
        command += ["-s3", "-s3.port.iceberg=0", "-master.telemetry=false"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=16", "-volume.preStopSeconds=0"]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def wait_until_up(self):
        def answers():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.ports["s3"])) == 0

        wait_until(answers, seconds=90)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def url(self, path):
        return f"s3://{path}?endpoint_override={self.endpoint}&scheme=http&region=us-east-1"

    def filesystem(self, **options):
        from pyarrow import fs

        place = {"endpoint_override": self.endpoint, "scheme": "http", "region": "us-east-1"}
        return fs.S3FileSystem(**place, **KEYS | options)

    def upload(self, folder, path):
        filesystem = self.filesystem()
        for file in sorted(folder.iterdir()):
            with filesystem.open_output_stream(f"{path}/{file.name}", compression=None) as stream:
                stream.write(file.read_bytes())


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("seaweed"))
    server.start()
    try:
        server.wait_until_up()
        server.filesystem(allow_bucket_creation=True).create_dir("bucket")
        yield server
    finally:
        server.kill()
