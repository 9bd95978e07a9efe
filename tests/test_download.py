"""Downloads, against a server on the loopback address."""

import http.server
import io
import tarfile
import threading
import zipfile

import pytest

from envs import UserError
from envs.data import download

HELLO = "ce013625030ba8dba906f756967f9e9ca394464a"  # git's hash of b"hello\n"


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if httpd.ranges else 0
            httpd.requests.append((self.path, start))
            fault = httpd.faults.pop(0) if httpd.faults else None
            if self.path not in httpd.files or fault == "busy":
                return self.send_error(503 if fault else 404)
            body = httpd.files[self.path][start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

        def log_message(self, *args):
            pass

    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.files, httpd.faults, httpd.requests, httpd.ranges = {}, [], [], True
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def tar(name, link=None):
    buffer, member = io.BytesIO(), tarfile.TarInfo(name)
    member.size, member.type, member.linkname = (0, tarfile.SYMTYPE, link) if link else (6, tarfile.REGTYPE, "")
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(b"hello\n"))
    return buffer.getvalue()


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, "hello\n")
    return buffer.getvalue()


def visible(data):
    return sorted(path.name for path in data.iterdir() if not path.name.startswith("."))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_is_retried_from_where_it_stopped(server, data, capsys, ranges):
    server.files["/p.tar"] = tar("places365_standard/train/abbey/1.jpg")
    server.faults, server.ranges = ["busy", "cut"], ranges
    download.download("places365", server.url + "/p.tar")
    assert (data / "places365/train/abbey/1.jpg").read_text() == "hello\n"
    assert [start for _, start in server.requests] == [0, 0, 5120 * ranges]
    assert "places2.csail.mit.edu" in capsys.readouterr().out and not (data / ".places365.partial").exists()
    download.download("places365", server.url + "/p.tar")
    assert len(server.requests) == 3


def test_a_failure_leaves_no_data_set_and_the_next_attempt_continues(server, data):
    server.files["/d.zip"], server.faults = zipped("DAVIS/JPEGImages/480p/bear/0.jpg"), ["cut"] * 3
    with pytest.raises(UserError, match="Run this again"):
        download.download("davis", server.url + "/d.zip")
    assert visible(data) == []
    download.download("davis", server.url + "/d.zip")
    assert (data / "DAVIS/JPEGImages/480p/bear/0.jpg").read_text() == "hello\n" and server.requests[-1][1] > 0


def test_a_missing_file_is_not_retried(server):
    with pytest.raises(UserError, match="404"):
        download.download("davis", server.url + "/gone.zip")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "archive",
    [
        tar("../../../out"),
        tar("DAVIS/link", link="../.."),
        zipped("DAVIS/../../../../out"),
        zipped("other/a"),
        b"<html>",
    ],
    ids=["tar path", "tar link", "zip path", "another archive", "no archive"],
)
def test_a_bad_archive_is_refused(server, data, tmp_path, archive):
    server.files["/a"] = archive
    with pytest.raises(UserError, match="refused"):
        download.download("davis", server.url + "/a")
    assert visible(data) == [] and not list(tmp_path.rglob("out"))


def test_dmcgb_is_checked_against_its_hashes_and_mended(server, data, tmp_path, monkeypatch):
    assert len(download.HASHES.read_text().splitlines()) == 1 + 2 + 10 + 100
    (tmp_path / "hashes").write_text(f"hash\tpath\n{HELLO}\tcolor_easy.pt\n{HELLO}\tvideo_hard/video0.mp4\n")
    monkeypatch.setattr(download, "HASHES", tmp_path / "hashes")
    server.files = {"/color_easy.pt": b"hello\n", "/video_hard/video0.mp4": b"tampered\n"}
    with pytest.raises(UserError, match="known hash"):
        download.download("dmcgb", server.url)
    assert visible(data) == []

    server.files["/video_hard/video0.mp4"] = b"hello\n"
    download.download("dmcgb", server.url)
    (data / "dmcgb/color_easy.pt").write_text("rotten")
    server.requests.clear()
    download.download("dmcgb", server.url)
    assert server.requests == [("/color_easy.pt", 0)]
    assert [(data / "dmcgb" / name[1:]).read_text() for name in server.files] == ["hello\n"] * 2
