import socket
import threading
import time
import warnings
from contextlib import contextmanager
from functools import cached_property

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving_client import running_server

from ling_jax.server import run
from ling_jax.server.service import Service
from ling_jax.server.settings import Settings

KEY = "secret"
# Two shapes of step in all, so that little is compiled.
SMALL = "--max-num-seqs", 1, "--prefill-chunk", 32, "--max-model-len", 512


class Api:
    """A server, through the official client and through plain HTTP."""

    def __init__(self, url):
        self.url, headers = url, {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=120)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0, timeout=120)

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def chat(self, messages, **options):
        return self.client.chat.completions.create(model="demo", messages=messages, **options)

    def complete(self, prompt, **options):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # at OpenAI
            return self.client.completions.create(model="demo", prompt=prompt, **options)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.http.base_url.port), timeout=60)

    def metric(self, name, prefix="ling_jax_", **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (x for family in families for x in family.samples if x.name == prefix + name)
        return sum(x.value for x in samples if labels.items() <= x.labels.items())

    def wait_for(self, name, value, **labels):
        deadline = time.monotonic() + 60
        while (found := self.metric(name, **labels)) != value:
            assert time.monotonic() < deadline, f"{name} stayed at {found}"
            time.sleep(0.01)


@contextmanager
def in_this_process(llm, **settings):
    """For tests that must reach into the engine."""
    service = Service(llm, Settings("demo", **settings))
    server = run.make_server(service)
    with run.reserve("127.0.0.1", 0) as bound:
        url = run.listen(bound).removesuffix("/v1")
        thread = threading.Thread(target=run.run, args=(server, service, bound))
        thread.start()
        try:
            yield Api(url)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@pytest.fixture(scope="module")
def server():
    options = "--api-key", KEY, "--max-body-bytes", "64KiB", "--max-output-tokens", 400
    with running_server(*SMALL, *options) as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    return Api(server.url)
