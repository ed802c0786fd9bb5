import itertools
import os
import re
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from server import Server, points_of
from support import rows, run, summary, tiny, wait_for

from noeira_cli import UsageError
from noeira_cli.cli.commands import sync
from noeira_cli.report import retry
from noeira_cli.report.logger import RunInfo
from noeira_cli.report.remote import client, live
from noeira_cli.report.remote.client import KEY, URL, find_server
from noeira_cli.runs.folder import Identity

SECRET = "sk-$ecret#1"


@pytest.fixture
def server(monkeypatch):
    server = Server()
    monkeypatch.setenv(URL, server.url + "/")
    monkeypatch.setenv(KEY, SECRET)
    monkeypatch.setattr(live, "LINGER_SECONDS", 0.02)
    yield server
    server.stop()


@pytest.fixture
def quick_close(monkeypatch):
    monkeypatch.setattr(live, "CLOSE_SECONDS", 0.8)
    monkeypatch.setattr(live, "FINISH_SECONDS", 0.2)


def started():
    logger = live.RemoteLogger()
    logger.start(RunInfo(Path(), Identity.of(Path()), {"seed": 0}, 0))
    return logger


def test_the_wire_format(cli, server, monkeypatch):
    monkeypatch.setattr(live, "LINGER_SECONDS", 60)
    began = time.time()
    status, out, err = cli("train", *tiny("run_dir=my run", "trainer.log_every=4"))
    (first, start), *middle, (last, end) = server.stored
    assert (status, first, last) == (0, "/api/runs", f"/api/runs/{start['run_id']}/finish")
    assert re.fullmatch(r"[\w-]+", start["run_id"]) and start["run_name"] == "my run"
    assert start["config"]["agent.gamma"] == "0.99" and all(isinstance(v, str) for v in start["config"].values())
    name, score = end.pop("outcome").split("=")
    assert (name, float(score)) == ("eval_return", pytest.approx(summary("my run")["eval_return"]))
    assert end == {"run_id": start["run_id"], "status": "done"}
    assert {(path, body["run_id"]) for path, body in middle} == {("/api/ingest", start["run_id"])}
    assert 190 <= max(len(body["metrics"]) for _, body in middle) <= 200
    points = [point for _, body in middle for point in body["metrics"]]
    assert [point["step"] for point in points] == sorted(point["step"] for point in points)
    times = {(row["step"], round(1000 * row["time"])) for row in rows("my run")}
    assert {(point["step"], point["wall_time_ms"]) for point in points} == times
    assert 0 < points[-1]["wall_time_ms"] <= 1000 * (time.time() - began)
    assert {"policy_loss", "critic_loss", "alpha", "mean_q", "episode_return"} <= {point["name"] for point in points}
    assert server.points() == points_of("my run")
    assert {key for _, _, key in server.requests} == {f"Bearer {SECRET}"}
    assert f"{len(points)} points sent, 0 dropped" in out
    assert SECRET not in out + err
    assert not any(SECRET.encode() in file.read_bytes() for file in Path().rglob("*.*"))

    before = len(server.requests)
    assert (cli("sync", "run=my run")[0], len(server.requests)) == (0, before)


def test_an_offline_run_sends_nothing_until_it_is_synced(cli, server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv(URL)
        assert "remote" not in cli("train", *tiny("run_dir=run"))[1]
        assert cli("sync", "run=run")[0] == 2
    assert server.requests == []
    assert cli("sync", "run=run")[0] == 0
    assert [path.rpartition("/")[2] for path, _ in server.stored] == ["runs", "ingest", "finish"]
    assert float(server.bodies("/finish")[0]["outcome"][12:]) == pytest.approx(summary("run")["eval_return"])
    assert server.points() == points_of("run")


def test_a_resumed_run_keeps_its_id_and_repeats_no_point(server):
    run(tiny("run_dir=run"), should_stop=lambda row: row["step"] == 160)
    Path("run/checkpoints/last.pt").unlink()  # as a crash would: steps 80 to 160 are run again
    run(["resume=run"])
    assert len({body["run_id"] for _, body in server.stored}) == len(server.bodies("/runs")) == 1
    assert [body["status"] for body in server.bodies("/finish")] == ["killed", "done"]
    assert [point[:2] for point in server.points()] == [point[:2] for point in points_of("run")]


@pytest.mark.parametrize("fault", ["hang", "drop", 500, 429, 401, 400, "gone"])
@pytest.mark.parametrize("healthy_requests", [0, 2])
@pytest.mark.slow
def test_after_any_fault_sync_completes_the_record(cli, server, quick_close, capsys, fault, healthy_requests):
    server.answer = lambda path: 200 if len(server.requests) <= healthy_requests else fault

    def pace(row):
        if row["step"] == 80:  # by now the first row is logged
            wait_for(lambda: len(server.stored) >= healthy_requests)
            if fault == "gone":
                time.sleep(0.1)
                server.stop()

    if fault == "gone":
        server.answer = lambda path: 200 if healthy_requests else "drop"
    assert run(tiny("run_dir=run"), should_stop=pace)["status"] == "done"
    out, err = capsys.readouterr()
    sent, dropped = map(int, re.search(r"(\d+) points sent, (\d+) dropped\. .*noeira sync run=run", out).groups())
    assert (sent, sent + dropped) == (len(server.points()), len(points_of("run"))) and dropped > 0
    assert SECRET not in out + err
    if fault == 401:
        assert err.count("401") == 1
        assert KEY in err
        assert len(server.requests) == healthy_requests + 1

    server.answer = lambda path: 200
    if fault == "gone":
        server.start()
    assert cli("sync", "run=run")[0] == 0
    assert server.points() == points_of("run")
    assert [body["status"] for body in server.bodies("/finish")] == ["done"]


@pytest.mark.slow
def test_a_hung_server_never_holds_the_loop_and_closing_takes_under_5_seconds(logged, server):
    server.answer = lambda path: "hang" if "ingest" in path else 200
    logger = started()
    for step in range(5_000):
        logger.log({"step": step, "time": 0.0, "a": 1.0, "b": float("nan")})
    waiting, dropped = (
        int(text.replace(",", "")) for text in re.findall(r"([\d,]+) (?:waiting|dropped)", logger.status())
    )
    assert waiting <= live.QUEUE_ROWS + client.MAX_POINTS and waiting + dropped == 5_000
    began = time.monotonic()
    logger.close("done", "")
    assert time.monotonic() - began < 5
    assert "0 points sent, 5,000 dropped" in logged[-1]


@pytest.mark.parametrize("header", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)])
def test_retry_after_is_honoured_even_while_closing(server, header):
    answers = itertools.chain([200, (429, {"Retry-After": header()})], itertools.repeat(200))
    server.answer = lambda path: next(answers)
    logger = started()
    logger.log({"step": 1, "time": 0.0, "a": 1.0})
    wait_for(lambda: len(server.requests) == 2)
    logger.close("done", "")
    assert server.requests[2][0] - server.requests[1][0] > 0.9
    assert server.points() == [(1, "a", 1.0)]


def test_retries_back_off_and_silence_brings_a_ping(server, monkeypatch):
    monkeypatch.setattr(live, "PING_SECONDS", 0.1)
    answers = itertools.chain([503, 408, "drop"], itertools.repeat(200))
    server.answer = lambda path: next(answers)
    logger = started()
    wait_for(lambda: server.bodies("/ping"))
    logger.close("stopped", "signal 15")
    gaps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(server.requests[:4])]
    assert all(gap >= least for gap, least in zip(gaps, [0.25, 0.5, 1.0], strict=True))
    assert server.bodies("/ping")[0] == {"run_id": server.bodies("/runs")[0]["run_id"]}


def test_the_key_follows_a_redirect_only_on_its_own_server(cli, server):
    other = Server()
    server.answer = lambda path: (307, {"Location": other.url + "/runs"})
    status, _, err = cli("train", *tiny("run_dir=run"))
    other.stop()
    assert status == 0, err
    assert other.requests == []
    assert "redirects" in err
    server.answer = lambda path: 200 if path.startswith("/v2") else (308, {"Location": f"/v2{path}"})
    assert cli("sync", "run=run")[0] == 0
    assert server.points() == points_of("run")


@pytest.mark.parametrize(("fault", "words"), [(401, KEY), (500, "answered 500")])
def test_a_failed_sync_says_why(cli, server, monkeypatch, fault, words):
    monkeypatch.setattr(sync, "ATTEMPTS", 2)
    run(tiny("run_dir=run", "logger=none"))
    server.answer = lambda path: fault
    status, _, err = cli("sync", "run=run")
    assert status == 1, err
    assert words in err
    assert SECRET not in err


def poison(server, step):
    """The server answers 500 to any batch that holds this step. Returns the list of those requests."""
    refused = []

    def answer(path):
        if any(point["step"] == step for point in server.latest_body.get("metrics", ())):
            refused.append(path)
            return 500
        return 200

    server.answer = answer
    return refused


@pytest.mark.parametrize("closing", [False, True])
def test_a_batch_that_always_fails_is_given_up_and_counted(logged, server, monkeypatch, closing):
    monkeypatch.setattr(retry, "_FIRST_WAIT", 30 if closing else 0.001)
    refused = poison(server, 1)
    logger = started()
    logger.log({"step": 1, "time": 0.0, "a": 1.0})
    wait_for(lambda: refused)
    logger.log({"step": 2, "time": 0.0, "a": 2.0})
    wait_for(lambda: closing or server.points())
    logger.close("done", "")
    assert (len(refused), server.points()) == (10, [(2, "a", 2.0)])
    assert "1 points sent, 1 dropped" in logged[-1]


def test_an_outage_or_a_failing_ping_costs_no_batch(server, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT", 0)
    monkeypatch.setattr(live, "PING_SECONDS", 0.01)
    server.answer = lambda path: 500 if "ping" in path else 200
    logger = started()
    wait_for(lambda: len(server.requests) > 2)
    server.stop()
    logger.log({"step": 1, "time": 0.0, "a": 1.0})
    time.sleep(0.5)
    server.start()
    wait_for(server.points)
    logger.close("done", "")


def test_sync_goes_on_past_a_batch_that_always_fails(cli, server, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT", 0.001)
    run(tiny("run_dir=run", "logger=none", "trainer.log_every=4"))
    refused = poison(server, 4)
    status, _, err = cli("sync", "run=run")
    assert (status, len(refused)) == (1, 10)
    assert f"and {len(points_of('run')) - len(server.points())} given up" in err
    assert (server.points()[-1][0], len(server.bodies("/finish"))) == (240, 1)
    server.answer = lambda path: 200
    assert cli("sync", "run=run")[0] == 0
    assert server.points() == points_of("run")


@pytest.mark.parametrize(
    ("score", "outcome"),
    [((812.4, 0), "eval_return=812.4"), ((-20, 2), "eval_return=-20.0 eval_diverged=2"), ((None, 0), "")],
)
def test_the_outcome_is_the_score(score, outcome):
    assert client.outcome_of(score) == outcome


PLAIN = f"{URL}=http://127.0.0.1:1/x\n{KEY}={SECRET}\n"


@pytest.fixture
def no_variables(monkeypatch):
    monkeypatch.delenv(URL)


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        re.sub("=(.*)", r'="\1"', PLAIN).encode(),
        re.sub("(.*)=(.*)", r"export \1='\2'  # mine", PLAIN).encode(),
        re.sub("(.*)=(.*)", r"  \1 = \2  ", PLAIN).strip().encode(),
        f"# café\nnot a setting at all\n{PLAIN}".encode("cp1252"),
    ],
)
def test_dotenv_reads_the_same_however_it_was_saved(no_variables, data):
    Path(".env").write_bytes(data)
    found = find_server()
    assert (found.url, found.key) == ("http://127.0.0.1:1/x", SECRET)
    assert SECRET not in repr(found) and KEY not in os.environ


def test_the_environment_wins_over_dotenv(monkeypatch):
    Path(".env").write_text(PLAIN)
    assert find_server() is None  # an empty URL switches it off
    monkeypatch.setenv(URL, "http://127.0.0.1:2")
    assert (find_server().url, find_server().key) == ("http://127.0.0.1:2", SECRET)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PLAIN.replace("http://", ""), "must look like https://"),
        (PLAIN.replace("http://", f"http://me:{SECRET[:8]}@"), "no password"),
        (PLAIN.replace(SECRET, f"“{SECRET}”"), "curly quote"),
        (PLAIN.replace(SECRET, f'"{SECRET}'), "line 2"),
    ],
)
def test_bad_settings_are_named_but_never_quoted(no_variables, text, words):
    Path(".env").write_text(text)
    with pytest.raises(UsageError, match=words) as caught:
        find_server()
    assert SECRET[:8] not in str(caught.value)
