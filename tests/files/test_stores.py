"""A store's own rules hold, a file stays the one that was listed, and secrets stay secret."""

import base64
import itertools
import os
import pickle
import socket
import time
import traceback
import urllib.parse
from datetime import UTC, datetime, timedelta

import fsspec
import numpy as np
import psutil
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import fs

from evenfeed import (
    ConfigError,
    EvenfeedError,
    EvenfeedWarning,
    FileError,
    JsonLines,
    Loader,
    Tokens,
)
from evenfeed.errors import DamagedError
from evenfeed.sources.files import clients, store
from evenfeed.sources.files.listing import list_files
from evenfeed.sources.files.urls import Url
from tests.files.serving import serving
from tests.support import take

TOKENS = bytes(range(256)) * 16


@pytest.fixture(autouse=True)
def quick_retries_and_no_keys_of_the_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(store, "SECONDS_TO_RETRY_LISTINGS", 0.1)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def from_web(url, **options):
    return Tokens(url, 256, dtype="uint8", filesystem=fsspec.filesystem("http"), **options)


def all_that_is_shown(error):
    """This includes the errors that a traceback leaves out but a crash reporter sends."""
    text = "".join(traceback.format_exception(error.with_traceback(None)))
    while error is not None:
        text += repr(error)
        error = error.__cause__ or error.__context__
    return text


class TestChanges:
    @pytest.fixture
    def paths(self, tmp_path):
        paths = [tmp_path / f"{number}.npy" for number in range(3)]
        for path in paths:
            self.write(path, np.arange(100_000))
        # The clock of a file system ticks only every few milliseconds.
        time.sleep(0.02)
        return paths

    def write(self, path, tokens):
        np.save(path, tokens)
        os.utime(path, (1, 1))

    @pytest.mark.parametrize("number", [0, 2], ids=["open", "not yet open"])
    @pytest.mark.parametrize("way", ["renamed over", "written over"])
    def test_a_replacement_with_the_same_size_and_time_is_noticed(self, paths, number, way):
        batches = iter(Loader(Tokens(paths, 1000), 10))
        next(batches)
        if way == "written over":
            self.write(paths[number], np.arange(100_000) + 1)
        else:
            # This differs only where a fingerprint does not look.
            self.write(
                paths[0].with_name("new.npy"),
                np.where(np.arange(100_000) == 20_000, 0, np.arange(100_000)),
            )
            paths[0].with_name("new.npy").replace(paths[number])
        with pytest.raises(FileError, match=rf"{number}\.npy has been changed"):
            list(batches)

    def test_a_chmod_or_a_new_hard_link_is_no_change(self, paths):
        batches = iter(Loader(Tokens(paths, 1000), 10))
        next(batches)
        for path in paths:
            path.chmod(0o400)
            os.link(path, path.with_suffix(".backup"))
        assert len(list(batches)) == 29

    def test_a_store_without_times_is_judged_by_contents_at_each_start(self, tmp_path):
        class Timeless(MemoryFileSystem):
            def info(self, path, **options):
                facts = super().info(path, **options)
                return {key: facts[key] for key in ("name", "size", "type")}

        def publish(tokens):
            filesystem.pipe_file("/timeless.bin", tokens.astype(np.uint8).tobytes())
            with pytest.warns(EvenfeedWarning, match="gives no time or checksum"):
                return Tokens("/timeless.bin", 1000, **options)

        filesystem = Timeless()
        options = {"dtype": "uint8", "filesystem": filesystem, "cache_dir": tmp_path}
        unread = publish(np.ones(400_000))
        assert len(unread) == 400
        assert publish(np.zeros(400_000))[100]["input_ids"][0] == 0
        indexes = sorted(tmp_path.glob("indexes/*"))
        assert len(publish(np.zeros(400_000))) == 400
        assert sorted(tmp_path.glob("indexes/*")) == indexes != []
        assert publish(np.arange(400_000) == 200_000)[200]["input_ids"][0] == 1
        with pytest.raises(FileError, match="has been changed"):
            unread[0]
        filesystem.rm("/timeless.bin")

    def test_a_cache_of_listings_hides_no_change(self):
        class Remembering(MemoryFileSystem):
            def info(self, path, **options):
                return self.dircache.setdefault(path, super().info(path, **options))

            def invalidate_cache(self, path=None):
                self.dircache.clear()

        def publish(windows):
            filesystem.pipe_file("/remembered.bin", TOKENS[:256] * windows)

        filesystem = Remembering()
        options = {"dtype": "uint8", "filesystem": filesystem}
        publish(1)
        len(Tokens("/remembered.bin", 256, **options))
        publish(2)
        source = Tokens("/remembered.bin", 256, **options)
        assert len(source) == 2
        publish(3)
        with pytest.raises(FileError, match="has been changed"):
            source[0]
        filesystem.rm("/remembered.bin")

    def test_a_new_commit_on_the_hub_is_noticed(self, request):
        httpx = pytest.importorskip("httpx2")
        from huggingface_hub import HfFileSystem, set_client_factory
        from huggingface_hub.utils._http import default_client_factory

        def hub(request):
            path = request.url.path
            if "/resolve/" in path:
                first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
                return httpx.Response(206, content=data[first : last + 1])
            entry = {"type": "file", "path": "a.u8", "size": len(data), "oid": data[:20].hex()}
            is_listing = "/tree/" in path or "/paths-info/" in path
            return httpx.Response(200, json=[entry] if is_listing else {"id": "team/corpus"})

        def build():
            return Tokens("hf://datasets/team/corpus/*.u8", 256, dtype="uint8", filesystem=client)

        # The Hub is a function, so no socket is opened.
        set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub)))
        request.addfinalizer(lambda: set_client_factory(default_client_factory))
        client = HfFileSystem(token=False, skip_instance_cache=True)
        data = bytes([1]) * 1024
        assert build()[0]["input_ids"][0] == 1
        data = bytes([2]) * 1024
        unread = build()
        data = bytes([3]) * 1024
        with pytest.raises(FileError, match="has been changed"):
            unread[0]
        assert build()[0]["input_ids"][0] == 3


class TestFailures:
    def test_a_web_servers_outage_is_waited_out_and_is_not_a_missing_file(self):
        # Each request for a range is followed by a look at the file's version.
        statuses = itertools.cycle([503, 503, 429, 502, None])
        with serving(lambda request: next(statuses) or TOKENS) as server:
            assert len(list(from_web(f"http://{server.host}/a.u8"))) == 16
            server.respond = lambda request: 503
            with pytest.raises(FileError, match=r"could not be read in \d+ tries: .*503"):
                from_web(f"http://{server.host}/a.u8")

    @pytest.mark.parametrize(("status", "message"), [(404, "no file at"), (403, "read: .*403")])
    def test_a_missing_or_refused_file_is_reported_without_retries(self, status, message):
        with serving(lambda request: status) as server, pytest.raises(FileError, match=message):
            from_web(f"http://{server.host}/a.bin")
        assert len(server.requests) == 2

    def test_googles_client_does_not_keep_trying_by_itself(self, closed_port, monkeypatch):
        monkeypatch.setattr(clients, "_LONGEST_RETRY_OF_GCS", timedelta(seconds=0.001))
        url = f"gs://anonymous@bucket/a.jsonl?endpoint_override={closed_port}&scheme=http"
        with pytest.raises(FileError, match=r"gs://bucket/a\.jsonl could not be read"):
            JsonLines(url)

    @pytest.mark.parametrize("size", [-1, 10])
    def test_a_disk_that_fails_is_not_taken_for_damage(self, tmp_path, size):
        (tmp_path / "a.bin").write_bytes(TOKENS)
        [file] = list_files(tmp_path, None, Tokens.suffixes)

        def read_from_a_folder():
            with file.open() as stream:
                folder = os.open(tmp_path, os.O_RDONLY)
                os.dup2(folder, stream.fileno())
                os.close(folder)
                stream.read(size)

        with pytest.raises(FileError, match=r"a\.bin could not be read") as error:
            read_from_a_folder()
        assert not isinstance(error.value, DamagedError)


class TestSecrets:
    @pytest.mark.parametrize(
        "url",
        [
            "http://{}/a.bin?X-Amz-Date=1&X-Amz-Signature=SECRET%2F{}",
            "http://{}/a.bin?sv=1&se=2&sig=SECRET{}",
            "http://{}/a.bin?token=SECRET{}",
            "http://user:SECRET{1}@{0}/a.bin",
        ],
    )
    def test_they_reach_the_server_alone_and_may_be_renewed(
        self, url, tmp_path, caplog, monkeypatch
    ):
        def respond(request):
            login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic"))
            is_allowed = "SECRET" in request.path or b"SECRET" in login
            return TOKENS if is_allowed and request.path.startswith("/a.bin") else 403

        monkeypatch.setattr(store, "SECONDS_TO_RETRY_READS", 0.02)
        with serving(respond) as server:
            source = from_web(url.format(server.host, 1))
            loader = Loader(source, 4)
            take(loader, 1)
            assert source.files == [f"http://{server.host}/a.bin"]
            assert source.locate(0)[0] == source.files[0]

            server.requests.clear()
            renewed = Loader(from_web(url.format(server.host, 2)), 4)
            renewed.load_state_dict(loader.state_dict())
            assert len(list(renewed)) == 3
            assert not any("Range" in request.headers for request in server.requests)

            unread = from_web(url.format(server.host, 3), cache_dir=tmp_path)
            server.respond = lambda request: 500
            with pytest.raises(FileError, match="could not be read in") as error:
                unread[0]
        assert "tried again" in caplog.text
        assert "SECRET" not in all_that_is_shown(error.value) + caplog.text

    def test_a_query_that_says_which_file_is_meant_tells_files_apart(self):
        with serving(lambda request: request.path[-1].encode() * 256) as server:
            source = from_web([f"http://{server.host}/download?id={id}" for id in "12"])
            assert [chr(sample["input_ids"][0]) for sample in source] == ["1", "2"]

    @pytest.mark.parametrize(
        "url",
        [
            "s3://key:SECRET/SECRET@bucket/a?{}",
            "s3://key:123/SECRET@bucket/a?{}",
            "s3://key:SECRET#SECRET@bucket/a?{}",
            "s3://key:SECRET@bucket/a?{}&unknown=SECRET",
            "s3://key:SECRET SECRET@bucket/a?{}",
            "unknown://user:SECRET@host/a?sig=SECRET",
            "simplecache::unknown://user:SECRET@host/a?sig=SECRET",
        ],
    )
    def test_a_url_that_cannot_be_used_is_not_quoted(self, url, closed_port):
        with pytest.raises(EvenfeedError) as error:
            JsonLines(url.format(f"endpoint_override={closed_port}&region=us-east-1"))
        assert "SECRET" not in all_that_is_shown(error.value)

    def test_wrong_arguments_are_not_quoted(self):
        for paths, filesystem in ([["a?sig=SECRET"]], None), ("a", {"secret": "SECRET"}):
            with pytest.raises(ConfigError, match="must be") as error:
                JsonLines(paths, filesystem=filesystem)
            assert "SECRET" not in str(error.value)

    @pytest.mark.parametrize(
        "text", ["hf://datasets/a/b@main/c", "http://host:80/a@2x", "s3://bucket/10:00/a@b"]
    )
    def test_an_at_sign_in_a_path_is_not_a_login(self, text):
        assert repr(Url.parse(text)) == text


class TestWorkers:
    def test_azure_keeps_its_kind_of_credential(self, closed_port):
        url = Url.parse(f"abfs://me@{closed_port}/box/a?enable_tls=false&credential_kind=anonymous")
        client, _ = clients.open_url(url)
        assert pickle.loads(pickle.dumps(clients.Clients(client, url))).get().equals(client)
        with pytest.raises(ConfigError, match="Pass its URL as the path"):
            pickle.loads(pickle.dumps(clients.Clients(client))).get()

    @pytest.mark.parametrize("is_url", [True, False])
    def test_a_fork_gets_and_renews_the_keys_of_a_web_identity(self, tmp_path, monkeypatch, is_url):
        def respond(request):
            if request.command != "POST":
                return TOKENS if request.path.endswith(".u8") else 404
            form = urllib.parse.parse_qs(request.rfile.read(int(request.headers["Content-Length"])))
            assert form[b"WebIdentityToken"] == [b"signed-by-kubernetes"]
            # The first keys are at their end at once.
            expiry = datetime.now(UTC) + timedelta(hours=len(grants))
            grants.append(f"granted{len(grants)}")
            return (
                '<Answer xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><Credentials>'
                f"<AccessKeyId>{grants[-1]}</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
                f"<SessionToken>c</SessionToken><Expiration>{expiry.isoformat()}</Expiration>"
                "</Credentials></Answer>"
            ).encode()

        grants = []
        with serving(respond) as server:
            # The SDK's own request would need TLS on port 443, so the trainer has plain keys.
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "trainer")
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
            place = {"endpoint_override": server.host, "scheme": "http", "region": "us-east-1"}
            path = f"s3://bucket/a.u8?{urllib.parse.urlencode(place)}"
            filesystem = None if is_url else fs.S3FileSystem(**place)
            source = Tokens(path, 256, dtype="uint8", filesystem=filesystem, cache_bytes=0)

            monkeypatch.delenv("AWS_ACCESS_KEY_ID")
            (tmp_path / "token").write_text("signed-by-kubernetes\n")
            monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
            monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/dummy")
            monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://{server.host}")
            assert not clients._needs_keys_from_sts()  # noqa: SLF001
            with Loader(source, 8, num_workers=1) as loader:
                assert len(list(loader)) == 2
        assert grants == ["granted0", "granted1"]
        assert "Credential=granted1" in server.requests[-1].headers["Authorization"]


def test_an_open_block_of_a_huge_file_takes_only_its_own_addresses(tmp_path):
    path = tmp_path / "sparse.bin"
    with path.open("wb") as file:
        file.truncate(100 * 10**9)
    process = psutil.Process()
    addresses, descriptors = process.memory_info().vms, process.num_fds()
    source = Tokens(path, 1024, dtype="uint16", lanes=None)
    assert len(take(Loader(source, 64, shuffle=True), 2)) == 2
    assert process.memory_info().vms - addresses < 10 * 10**9
    assert process.num_fds() - descriptors < 10
