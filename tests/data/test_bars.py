"""The BARS loader, with the real client, against a small archive on a loopback server."""

import hashlib
import http.server
import io
import threading
import zipfile

import pytest

import embkit as ek
from embkit._data import bars
from tests.data.helpers import contents

constants = pytest.importorskip("huggingface_hub.constants")
FILES = {
    "train.csv": "label,I1,C1,C2\n1,0,5,7\n0,1,6,7\n",
    "valid.csv": "label,I1,C1,C2\n0,0.25,5,8\n",
    "test.csv": "label,I1,C1,C2\n1,0.5,9,7\n",
}


def archive_of(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(f"Criteo_x1/{name}", text)
    return data.getvalue()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.path != "/datasets/reczoo/Criteo_x1/resolve/main/Criteo_x1.zip":
            self.send_error(404)
            return False
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{"b" * 64}"')
        self.send_header("Content-Length", str(len(self.server.archive)))
        self.end_headers()
        return True

    def do_GET(self):
        if self.do_HEAD():
            self.server.downloads += 1
            self.wfile.write(self.server.archive[: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.archive, server.cut, server.downloads = archive_of(FILES), None, 0
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its tries.
        sums = [hashlib.md5(text.encode()).hexdigest() for text in FILES.values()]
        monkeypatch.setitem(bars.SUMS, "Criteo_x1", sums)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_loads():
    assert [contents(part) for part in ek.datasets.bars("Criteo_x1")] == [
        ([[[5], [7]], [[6], [7]]], [[0], [1]], [1, 0]),
        ([[[5], [8]]], [[0.25]], [0]),
        ([[[9], [7]]], [[0.5]], [1]),
    ]


def test_it_downloads_once_and_again_only_if_the_cache_is_damaged(server, tmp_path):
    assert_loads()
    assert_loads()
    assert server.downloads == 1
    (cached,) = tmp_path.rglob("Criteo_x1.zip")
    cached.write_bytes(cached.read_bytes()[:-30])
    assert_loads()
    assert server.downloads == 2


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (archive_of(FILES | {"valid.csv": "label\n1\n"}), "valid.csv in .* has the MD5 sum"),
        (archive_of({"train.csv": FILES["train.csv"]}), "has no valid.csv"),
        (b"<html>", "is damaged"),
    ],
    ids=["sum", "file", "zip"],
)
def test_a_wrong_archive_is_refused_and_not_trusted_later(server, archive, message):
    server.archive = archive
    with pytest.raises(ValueError, match=message):
        ek.datasets.bars("Criteo_x1")
    server.archive = archive_of(FILES)
    assert_loads()


def test_an_interrupted_download_is_not_taken_for_whole(server, tmp_path):
    server.cut = 100
    with pytest.raises(Exception, match=r"(?i)complete|consistency"):
        ek.datasets.bars("Criteo_x1")
    assert not list(tmp_path.rglob("Criteo_x1.zip"))
    server.cut = None
    assert_loads()


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match="Frappe_x1"):
        ek.datasets.bars("frappe")
