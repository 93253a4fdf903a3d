"""One suite for both transports and both readers: connections, timeouts, TLS, proxies and limits."""

import itertools
import os
import resource
import signal
import socket
import ssl
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import trustme

import evalkit
from evalkit import EvalkitError
from evalkit.analysis.hints import cure_for
from evalkit.load import oneshot
from evalkit.load.messages import Network
from evalkit.load.transports import reader as kernel_clock
from evalkit.plugin import Target, Turn
from evalkit_plugins.apis.openai import OpenAI
from tests.support.processes import descendants, gaps, query, run, served, started, stored, wait_for
from tests.support.scripted import AB, DONE, STOP, Reply, text
from tests.support.sources import write_rows

KEPT_ALIVE = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(AB), AB)


@pytest.fixture
def send(transport):
    def send(url, prompt="hi", **network):
        api = OpenAI()
        request = api.request(Turn(prompt, max_tokens=2), Target("", "m"))
        return oneshot.send(api, Network((url,), transport, **network), url, request)

    return send


def kind(record):
    return record.failure and record.failure.kind


def test_connections_are_open_before_the_clock_starts_and_are_kept(perf, serve, transport):
    server = serve(Reply([0.05, AB]))
    perf(server, parallel=4, number=16, transport=transport)
    assert len({seen.port for seen in server.seen}) == len(server.sockets) == 4
    assert {row["connect_time"] for row in stored()} == {0}


def test_more_than_a_hundred_streams_are_really_in_flight(perf, serve, transport):
    together = threading.Barrier(150, timeout=60)
    (run_,) = perf(serve(Reply([together.wait, AB])), parallel=150, number=150, transport=transport)
    assert run_.requests.ok == 150
    assert run_.peak_in_flight == 150


def test_a_kept_connection_found_closed_is_retried_into_send_delay(perf, serve, transport):
    server = serve(lambda _: Reply([0.2], framing="raw") if len(server.seen) == 2 else Reply([AB]))
    perf(server, number=2, transport=transport)
    second = stored()[1]
    assert second["status"] == "ok"
    assert len(server.seen) == 3
    assert second["send_delay"] >= 0.2
    assert second["start_time"] > server.seen[1].at + 0.15
    assert [row["resent"] for row in stored()] == [0, 1]


def test_dropped_requests_are_warned_of_and_an_eval_stores_them(perf, serve, transport):
    def drops_kept_connections(seen):
        return Reply([], framing="raw") if [s.port for s in server.seen].count(seen.port) > 1 else Reply([AB])

    (made,) = perf(server := serve(drops_kept_connections), number=4, transport=transport)
    assert made.warns("resent")
    assert len(server.seen) == made.requests.ok + len(stored("resent"))
    server.seen.clear()
    rows = write_rows([{"question": f"Q{n}", "answer": "ab"} for n in range(2)])
    (made,) = evalkit.evaluate(
        url=server.url, task="qa", dataset_path=rows, transport=transport, no_test_connection=True
    )
    assert made.accuracy.correct == 2
    assert made.requests.sent == 3
    assert made.requests.failed == 1
    assert len(server.seen) == 3


@pytest.mark.parametrize("delay", [0, 0.05], ids=["at once", "after our next request came"])
def test_a_kept_connection_that_the_server_had_closed_is_no_failure(serve, transport, delay):
    """As llama.cpp does, without saying so."""
    server = serve(Reply([b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(AB) + AB, delay], framing="raw"))
    rows = write_rows([{"question": f"Q{n}", "answer": "ab"} for n in range(12)])
    (made,) = evalkit.evaluate(url=server.url, task="qa", dataset_path=rows, transport=transport, retries=0, parallel=2)
    assert made.accuracy.correct == 12
    assert made.requests.failed == 0
    assert len(server.seen) == 1 + 12
    assert stored("resent") == []


@pytest.mark.parametrize(("sent", "expected"), [(b"", "connect"), (b"HTTP/1.1 200 OK\r\nCont", "truncated")])
def test_a_new_connection_that_closes_is_not_retried(perf, serve, transport, sent, expected):
    server = serve(Reply([sent], framing="raw"))
    perf(server, number=2, transport=transport)
    assert [row["error_kind"] for row in stored()] == [expected] * 2
    assert len(server.seen) == 2


def test_a_server_that_closes_after_each_reply(perf, serve, transport):
    server = serve(Reply([AB], framing="close"))
    assert perf(server, number=5, transport=transport)[0].requests.ok == len(server.seen) == 5


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (b"HTTP/1.1 100 Continue\r\n\r\n" + KEPT_ALIVE, None),
        (b"HTTP/1.0 200 OK\r\n\r\n" + AB, None),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n" + text("a"), "truncated"),
        (b"HTTP/1.1 204 No Content\r\n\r\n", "truncated"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "protocol"),
        (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 2**20, "protocol"),
    ],
    ids=["continue", "http_1_0", "short_body", "no_content", "not_http", "endless_header"],
)
def test_odd_http(send, serve, raw, expected):
    assert kind(send(serve(Reply([raw, 0.05], framing="raw")).url)) == expected


def test_silence_is_a_timeout(send, serve):
    record = send(serve(Reply([text("a"), 60])).url, read_timeout=0.3)
    assert kind(record) == "timeout"
    assert "--read-timeout" in record.failure.message


def test_the_total_timeout_ends_endless_comments(send, serve):
    record = send(serve(Reply(itertools.cycle([b": wait\n\n", 0.01]))).url, total_timeout=0.4)
    assert kind(record) == "timeout"
    assert "--total-timeout" in record.failure.message


def test_a_body_left_open_after_the_end_marker_is_not_waited_for(send, serve):
    server = serve(Reply([AB, 600]))
    assert kind(send(server.url)) is None
    assert server.seen[0].finished is None


def test_a_closed_port(send, closed_port):
    record = send(f"http://127.0.0.1:{closed_port}")
    assert kind(record) == "connect"
    assert record.written is None
    assert "refused" in record.failure.message


def test_a_big_request_arrives_whole(send, server):
    assert kind(send(server.url, "x" * 8_000_000)) is None
    assert server.prompts == ["x" * 8_000_000]


def test_compression_is_not_asked_for_and_headers_can_be_replaced(send, server):
    send(server.url + "?api-version=1 2", headers={"user-agent": "mine", "X-Note": "a=b"})
    (seen,) = server.seen
    assert seen.path == "/v1/chat/completions?api-version=1%202"
    assert [seen.headers[name] for name in ("accept-encoding", "user-agent", "x-note")] == ["identity", "mine", "a=b"]


def test_ipv6(send, serve):
    try:
        server = serve(host="::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    assert kind(send(server.url)) is None
    assert server.seen[0].headers["host"] == f"[::1]:{server.server_port}"


def test_a_name_whose_first_address_refuses(send, server, monkeypatch):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, server.server_port)) for ip in ("127.0.0.2", "127.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert kind(send(f"http://localhost:{server.server_port}")) is None


@pytest.fixture
def authority():
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    return authority


def tls(authority, name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


def test_https_verifies(send, serve, authority):
    server, misnamed = serve(tls=tls(authority)), serve(tls=tls(authority, "other.example"))
    complaint = send(server.url).failure.message
    assert "--ca-cert" in complaint
    assert "--ca-cert" in cure_for(complaint, None)
    assert cure_for(complaint, 502) is None  # a gateway's own failure, which no flag cures
    assert kind(send(misnamed.url, ca_cert="ca.pem")) == "connect"
    assert server.seen == misnamed.seen == []
    assert kind(send(server.url, "x" * 1_000_000, ca_cert="ca.pem")) is None
    assert kind(send(misnamed.url, insecure=True)) is None


def test_https_streams_on_kept_connections(perf, serve, authority, transport):
    server = serve(Reply([text("x" * 100_000), 0.01, AB]), tls=tls(authority))
    perf(server, number=6, parallel=2, ca_cert="ca.pem", transport=transport)
    assert [row["output_characters"] for row in stored("status = 'ok'")] == [100_002] * 6
    assert len(server.sockets) == 2


def test_client_certificates(send, serve, authority):
    context = tls(authority)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path("client.pem")
    server = serve(tls=context)
    assert kind(send(server.url, ca_cert="ca.pem")) == "connect"
    assert kind(send(server.url, ca_cert="ca.pem", client_cert="client.pem")) is None


def test_an_unreadable_certificate_is_refused(perf, serve, authority):
    with pytest.raises(EvalkitError, match="--ca-cert cannot be read"):
        perf(serve(tls=tls(authority)), ca_cert="nowhere.pem")


def test_the_proxy_variables(perf, serve, monkeypatch):
    server, proxy = serve(), serve()
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//user:proxy-pass@"))
    perf(server, number=2)
    assert [seen.path for seen in proxy.seen] == [f"{server.url}/v1/chat/completions"] * 2
    assert proxy.seen[0].headers["proxy-authorization"].startswith("Basic ")
    for exempt in ("127.0.0.1", "other.example, 127.0.0.0/8", "*"):
        monkeypatch.setenv("no_proxy", exempt)
        perf(server, number=1)
    assert len(server.seen) == 3
    assert len(proxy.seen) == 2
    assert [row["transport"] for row in query("select * from runs")] == ["aiohttp", "direct", "direct", "direct"]


def test_https_through_a_proxy(perf, serve, authority, monkeypatch):
    server, asked = serve(tls=tls(authority)), []

    def relay(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    def tunnel(door):
        with door.accept()[0] as near, socket.create_connection(("127.0.0.1", server.server_port)) as far:
            asked.append(near.recv(65536).split()[:2])
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=relay, args=(far, near), daemon=True).start()
            relay(near, far)

    with socket.create_server(("127.0.0.1", 0)) as door:
        threading.Thread(target=tunnel, args=(door,), daemon=True).start()
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.setenv("https_proxy", f"127.0.0.1:{door.getsockname()[1]}")
        assert perf(server, number=3, ca_cert="ca.pem", read_timeout=20)[0].requests.ok == 3
    assert asked == [[b"CONNECT", f"127.0.0.1:{server.server_port}".encode()]]


def bomb():
    """After a full flush, a block refers to nothing before it, so it can be sent again and again."""
    squeezer = zlib.compressobj(wbits=31)
    first, block = (squeezer.compress(text("x" * 2**20)) + squeezer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return itertools.chain([first + block * 63], itertools.repeat(block * 64))


ENDLESS = {
    "line": (lambda: itertools.chain([b"data: "], itertools.repeat(b"x" * 2**20)), "one event is over"),
    "event": (lambda: itertools.repeat(b"data: " + b"x" * 2**16 + b"\n"), "one event is over"),
    "output": (lambda: itertools.repeat(text("x" * 2**20)), "the output is over"),
    "reply": (lambda: itertools.repeat(b": " + b"x" * 2**20 + b"\n\n"), "the reply is over"),
    "whole": (lambda: itertools.chain([b"{"], itertools.repeat(b" " * 2**20)), "not streamed is over"),
    "bomb": (bomb, "the output is over"),
}


# The limits are checked above the transports. What each of those must do is to hold no more than it hands on.
@pytest.mark.parametrize(
    ("transport", "name"),
    [*(("native", name) for name in ENDLESS), *itertools.product(["python", "aiohttp"], ["reply", "bomb"])],
    indirect=["transport"],
)
def test_an_endless_reply_fails_within_a_memory_cap(serve, transport, name):
    steps, message = ENDLESS[name]
    reply = Reply(steps())
    server = serve(replace(reply, headers={"Content-Encoding": "gzip"}) if steps is bomb else reply)
    run(
        *("perf", "--url", server.url, "--prompt", "hi", "-n", 1, "--no-test-connection", "--transport", transport),
        *("--warmup-num", 0),
        status=1,
        limits={} if "SANITIZER" in os.environ else {resource.RLIMIT_DATA: (500 * 2**20,) * 2},  # that takes terabytes
    )
    (row,) = stored()
    assert row["error_kind"] == "protocol"
    assert message in row["error"]


def test_the_kernel_stamps_a_token_that_a_stopped_client_reads_late(serve, reader):
    go, marks = threading.Event(), []
    server = serve(Reply([go.wait, text("a") + STOP + DONE, lambda: marks.append(time.time())]))
    with started(
        "perf", "--url", server.url, "--prompt", "hi", "-n", 1, "--warmup-num", 0, "--no-test-connection"
    ) as client:
        wait_for(lambda: server.seen)
        (worker,) = descendants(client.pid)
        os.kill(worker, signal.SIGSTOP)
        threads = list(Path(f"/proc/{worker}/task").iterdir())  # each stops in its own time
        wait_for(lambda: all("T (stopped)" in (thread / "status").read_text() for thread in threads))
        go.set()
        wait_for(lambda: marks)
        time.sleep(0.5)
        os.kill(worker, signal.SIGCONT)
        assert client.wait() == 0
    (row,) = stored()
    assert row["start_time"] + row["ttft"] < marks[0] + 0.25
    assert row["client_lag"] > 0.4


@pytest.mark.parametrize("step", [-3600, -0.01, 0.01, 3600])
def test_setting_the_wall_clock_moves_no_stamp(monkeypatch, step):
    offset = [1000.0]
    monkeypatch.setattr(kernel_clock, "time", lambda: 60 + offset[0])
    monkeypatch.setattr(kernel_clock, "perf_counter", lambda: 60)
    clock = kernel_clock.KernelClock()
    offset[0] += step
    clock.follow()
    before, after = 1050, offset[0] + 50.002
    assert clock.arrivals([after], [50.003])[0] == pytest.approx([50.002])
    if abs(step) > 1:
        assert clock.arrivals([before, after], [50.001, 50.003])[0] == pytest.approx([50.0, 50.002])


def test_chunks_that_are_parsed_late_under_load_are_all_there(perf, reader):
    with served("serve", "--simulate", "--ttft-ms", 10, "--gap-ms", 10) as url:
        (run_,) = perf(url, model="simulated", parallel=64, number=128, output_tokens=70, read_timeout=20)
    assert run_.requests.ok == 128
    for row in stored():
        assert len(gaps(row)) == 69
        assert row["output_words"] == 70
        assert min(gaps(row)) >= 0
        assert row["ttft"] + sum(gaps(row)) == pytest.approx(row["latency"], abs=1e-4)


def test_a_request_is_retried_only_once(perf, serve, transport):
    server = serve(lambda _: Reply([0.2, AB]) if len(server.seen) <= 4 else Reply([0.3], framing="raw"))
    perf(server, number=5, parallel=4, transport=transport)
    assert len(server.seen) == 6
    assert stored()[4]["error_kind"] == "connect"
