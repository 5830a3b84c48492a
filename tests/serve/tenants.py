"""The check that one key reaches nothing of another's, for one server and for a cluster."""

import json
import unittest
from urllib.parse import urlsplit

from e2b import Sandbox
from harness import Server, headers_of, run

ANN, BOB = "e2b_" + "a1" * 20, "e2b_" + "b2" * 20
HASH = "ab" * 32


def upload(server: Server, body: bytes) -> str:
    """Returns the path with which it has done so."""
    link = urlsplit(server.api("GET", f"/templates/any/files/{HASH}")[1]["url"])
    path = f"{link.path}?{link.query}"
    assert server.ask("PUT", path, {}, body)[0] == 200
    return path


def check_apart(case: unittest.TestCase, ann: Server, bob: Server) -> None:
    """Ann makes one of everything, and Bob, who has nothing yet, asks for each."""
    sandbox = case.enterContext(ann.create(idempotency_key="same"))
    run(sandbox, "echo private >file")
    sandbox.create_snapshot("saved")
    volume = ann.api("POST", "/volumes", {"name": "data"})[1]
    secret = ann.api("POST", "/secrets", {"name": "token", "value": "private"})[1]
    build = ann.api("POST", "/v3/templates", {"name": "app"})[1]["buildID"]
    signed = upload(ann, b"private")
    own = f"/sandboxes/{sandbox.sandbox_id}"

    for path in ["/v2/sandboxes", "/snapshots", "/volumes", "/secrets"]:
        case.assertEqual([len(it.api("GET", path)[1]) for it in (ann, bob)], [1, 0], path)
    templates = {it["templateID"]: it for it in bob.api("GET", "/v2/templates")[1]}
    case.assertEqual(("app" in templates, templates["base"]["spawnCount"]), (False, 0))
    for path in [
        *(own + it for it in ["", "/logs", "/metrics"]),
        f"/volumes/{volume['volumeID']}",
        f"/secrets/{secret['secretID']}",
        "/templates/app",
        "/templates/aliases/saved",
        f"/templates/app/builds/{build}/logs",
    ]:
        case.assertEqual([it.api("GET", path)[0] for it in (ann, bob)], [200, 404], path)
    for method, path, body in [
        *(("POST", f"{own}/{it}", {}) for it in ["connect", "pause", "fork", "snapshots"]),
        ("POST", f"{own}/timeout", {"timeout": 1}),
        ("PUT", f"{own}/network", {}),
        ("DELETE", own, None),
        ("DELETE", f"/volumes/{volume['volumeID']}", None),
        ("POST", "/secrets/token", {"value": "other"}),
        ("DELETE", "/templates/app", None),
        ("DELETE", "/templates/saved", None),
        ("POST", f"/v2/templates/app/builds/{build}", {"fromTemplate": "base"}),
        ("POST", "/sandboxes", {"templateID": "saved"}),
    ]:
        case.assertEqual(bob.api(method, path, body)[0], 404, (method, path))
    rule = {"transform": {"headers": {"authorization": secret["placeholder"]}}}
    for body in [
        {"volumeMounts": [{"name": "data", "path": "/data"}]},
        {"network": {"rules": {"example.org": [rule]}}},
    ]:
        case.assertEqual(bob.api("POST", "/sandboxes", body)[0], 400, body)
    many = f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id}"
    case.assertEqual([len(it.api("GET", many)[1]["sandboxes"]) for it in (ann, bob)], [1, 0])
    link = f"/templates/any/files/{HASH}"
    case.assertEqual([it.api("GET", link)[1]["present"] for it in (ann, bob)], [True, False])
    case.assertEqual(bob.ask("PUT", signed.replace("=ann", "=bob"), {}, b"")[0], 401)
    page = bob.ask("GET", "/metrics", {"X-API-KEY": bob.key})[1].decode()
    case.assertNotIn("http_requests", page)
    for line in ['sandboxes{state="running"} 0', "snapshots 0", "saved_bytes 0"]:
        case.assertIn(f"ravelin_{line}\n", page)

    # The same names are free for him, and his tokens open nothing of hers.
    his = case.enterContext(bob.create(idempotency_key="same"))
    case.assertNotEqual(his.sandbox_id, sandbox.sandbox_id)
    his.create_snapshot("saved")
    token = bob.api("POST", "/volumes", {"name": "data"})[1]["token"]
    for claim, status in [(volume["token"], 200), (token, 401)]:
        path = f"/volumecontent/{volume['volumeID']}/dir?path=/"
        case.assertEqual(bob.ask("GET", path, {"Authorization": f"Bearer {claim}"})[0], status)
    for port in [49983, 8000]:
        headers = headers_of(his, port) | {"E2b-Sandbox-Id": sandbox.sandbox_id}
        status, answer = bob.ask("GET", "/files?path=file", headers | {"X-API-KEY": bob.key})
        case.assertEqual((status, json.loads(answer)["code"]), (401, 401))
    with ann.create("saved") as copy:
        case.assertEqual(run(copy, "cat file"), "private\n")
    case.assertTrue(Sandbox.delete_snapshot("saved", **bob.options))
    case.assertEqual(len(ann.api("GET", "/snapshots")[1]), 1)
