"""The server keeps its routes, the parameters that they take, their keys and its metrics."""

import json

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving_client import running_server

from tests.release.compare import json_breaks
from tests.release.support import released

KEY = "secret"
OPTIONS = "--max-num-seqs", 1, "--prefill-chunk", 32, "--max-model-len", 512
EXCHANGES = released("server")


@pytest.fixture(scope="module")
def client():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LING_JAX_API_KEY", KEY)
        with running_server(*OPTIONS) as server, connect(server.url) as client:
            yield client


def connect(url):
    headers = {"Authorization": f"Bearer {KEY}"}
    return httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)


def send(client, request):
    """Returns a response's status, media type and JSON. A stream gives a list of its events."""
    response = client.request(**request)
    media_type = response.headers["content-type"].split(";")[0]
    if media_type == "text/event-stream":
        lines = [x.removeprefix("data: ") for x in response.text.splitlines() if x]
        body = [line if line == "[DONE]" else json.loads(line) for line in lines]
    else:
        body = response.json()
    return {"status": response.status_code, "media_type": media_type, "body": body}


def metrics(client):
    """Returns the name, type and label names of each series. The process's own are left out."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        sample.name: {"type": family.type, "labels": sorted(sample.labels)}
        for family in families
        for sample in family.samples
        if sample.name.startswith("ling_jax_") and not sample.name.endswith("_created")
    }


@pytest.mark.parametrize("name", EXCHANGES)
def test_a_request_gets_the_status_and_the_keys_that_it_got(client, name):
    old = EXCHANGES[name]["response"]
    new = send(client, EXCHANGES[name]["request"])
    assert (new["status"], new["media_type"]) == (old["status"], old["media_type"]), new
    assert json_breaks(old["body"], new["body"]) == []
    if old["status"] >= 400:
        for key in ("type", "param", "code"):
            assert new["body"]["error"][key] == old["body"]["error"][key]


def test_the_metrics_keep_their_names_types_and_labels(client):
    for name in ("chat", "unknown_route"):  # a series with labels appears at its first event
        send(client, EXCHANGES[name]["request"])
    found = metrics(client)
    for name, old in released("metrics").items():
        assert found[name]["type"] == old["type"]
        assert set(old["labels"]) <= set(found[name]["labels"])
