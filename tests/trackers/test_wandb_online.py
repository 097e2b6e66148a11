"""The real client against a stand-in for the server, on loopback. It keeps one run's history."""

import gzip
import http.server
import json
import re
import threading

import pytest
import wandb

import sending
import stepscope
from programs import cli
from sending import eventually, record, train


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history, self.exit_codes, self.names = [], [], set()
        self.is_well, self.is_asked = threading.Event(), threading.Event()
        self.is_well.set()
        self.refusals = 0

    def losses(self):
        return [row["stepscope/step"] for row in self.history if "loss" in row]

    def query(self, operation, variables):
        project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
        run = {"id": "r", "name": variables.get("name"), "displayName": "r", "project": project}
        if operation == "UpsertBucket" and self.refusals:
            self.refusals -= 1
            return None
        if operation == "UpsertBucket":
            self.names.add(variables["name"])
            return {"upsertBucket": {"bucket": run}}
        if operation == "RunResumeStatus" and self.names:
            past = {
                "historyLineCount": len(self.history),
                "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": "{}",
                "wandbConfig": '{"t": {}}',
            }
            return {"model": project | {"bucket": run | past}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/up"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "u", "entity": "e", "flags": "{}", "teams": {"edges": []}}}

    def stream(self, request):
        if not self.is_well.is_set():
            self.is_asked.set()
            self.is_well.wait()
            return
        history = request.get("files", {}).get("wandb-history.jsonl", {})
        self.history += map(json.loads, history.get("content", []))
        if request.get("complete"):
            self.exit_codes.append(request["exitcode"])


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        body, data = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            found = self.server.query(operation, request.get("variables") or {})
            data = {"data": found} if found else {"errors": [{"message": "not now"}]}
        elif self.path.endswith("/file_stream"):
            self.server.stream(json.loads(body))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(data).encode())

    do_POST = do_PUT = answer


@pytest.fixture
def server(monkeypatch):
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server
        server.is_well.set()
        server.shutdown()


def test_a_resume_continues_the_run_and_a_lost_cursor_repeats_nothing(server):
    sending.kill(sending.start_training("runs", 120, ["wandb"]))
    assert eventually(lambda: server.exit_codes) == [1]
    with stepscope.start("runs", trackers=["wandb"], resume_from_step=100) as resumed:
        train(resumed, 101, 150)
    run = resumed.directory
    assert (server.names - {None}, server.exit_codes) == ({run.name}, [1, 0])
    assert server.losses() == sending.RESUMED_STEPS
    for path in (run / "trackers").iterdir():
        path.unlink()
    result = cli("sync", run, "--to", "wandb")
    assert result.returncode == 0, result.stderr
    assert server.losses() == sending.RESUMED_STEPS


def test_what_the_client_had_queued_at_the_deadline_is_sent_by_sync(server, capfd):
    server.is_well.clear()
    with stepscope.start("runs", trackers=["wandb"], finish_timeout_s=2) as run:
        train(run, 1, 5)
        eventually(server.is_asked.is_set)
    server.is_well.set()
    assert cli(*sending.printed_command(capfd.readouterr().err)).returncode == 0
    assert server.losses() == [1, 2, 3, 4, 5]


def test_a_run_that_could_not_be_opened_is_tried_again(server, capfd):
    server.refusals = 1
    record("runs", trackers=["wandb"])
    assert "tried again" in capfd.readouterr().err
    assert server.losses() == [1, 2, 3]


def test_an_offline_run_can_be_sent_online_later(server):
    run = record("runs", trackers={"name": "wandb", "mode": "offline"})
    assert not server.names
    assert cli("sync", run, "--to", "wandb").returncode == 0
    assert server.losses() == [1, 2, 3]


def test_an_artifact_that_fails_holds_nothing_else_up(server, capfd):
    with stepscope.start("runs", trackers=["wandb"]) as run:
        run.use_artifact("hf://org/base", kind="model")
        train(run, 1, 3)
    assert "hf://org/base is left out" in capfd.readouterr().err
    assert (server.losses(), server.exit_codes) == ([1, 2, 3], [0])


def test_a_joined_run_in_shared_mode_gets_everything_at_once(server, capfd):
    with wandb.init(mode="shared", settings=wandb.Settings(console="off")) as theirs:
        theirs.log({"theirs": 1}, step=5)
        with stepscope.start("runs", trackers=["wandb"]) as run:
            train(run, 1, 3)
            eventually(lambda: server.losses() == [1, 2, 3])
    wandb.teardown()
    assert [row["stepscope/step"] for row in server.history if "stepscope/step_s" in row] == [
        1,
        2,
        3,
    ]
    assert sum("theirs" in row for row in server.history) == 1
    assert "stepscope: wandb" not in capfd.readouterr().err


def test_a_run_of_our_own_in_shared_mode(server):
    record("runs", trackers={"name": "wandb", "mode": "shared"})
    assert (server.losses(), server.exit_codes) == ([1, 2, 3], [0])
