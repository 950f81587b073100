"""The flags of `vllm serve` that `serve` does not honour. Each is ignored or refused.

A flag is ignored only if leaving it out changes no reply and does not expose the server.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ling_jax.errors import LingError


@dataclass(frozen=True)
class Flag:
    """What becomes of one of vLLM's flags.

    Attributes:
        reason: Why it is ignored, or why it is refused.
        is_switch: It takes no value, and has a form that starts with `--no-`.
        harmless: The only values with which it is ignored. None is any, and a switch that is
            turned off is always harmless.
    """

    reason: str
    is_switch: bool = False
    harmless: tuple[str, ...] | None = None

    def check(self, name: str, values: Sequence[str]) -> None:
        """Raises a `LingError` if the flag, as it was given, asks for what cannot be done."""
        is_off = self.is_switch and name.startswith("--no-")
        if self.harmless is not None and not is_off and " ".join(values) not in self.harmless:
            given = "".join(f" {value!r:.40}" for value in values if self.harmless)
            raise LingError(f"{name}{given} is not supported: {self.reason}. Leave it out.")


def _flags(
    reason: str, options: str = "", switches: str = "", harmless: tuple[str, ...] | None = None
) -> dict[str, Flag]:
    with_values = {name: Flag(reason, False, harmless) for name in options.split()}
    return with_values | {name: Flag(reason, True, harmless) for name in switches.split()}


VLLM_FLAGS = {
    **_flags("no code from a checkpoint is ever run", switches="--trust-remote-code"),
    **_flags(
        "the caches are sized by --kv-cache-memory-bytes",
        "--gpu-memory-utilization --num-gpu-blocks-override",
    ),
    **_flags("a page always holds 128 tokens", "--block-size --mamba-block-size"),
    **_flags("nothing is offloaded to the host", "--swap-space --cpu-offload-gb"),
    **_flags(
        "every step is compiled, and its kernels are chosen by --backend",
        "--compilation-config -cc -O --optimization-level --cuda-graph-sizes "
        "--cudagraph-capture-sizes --max-cudagraph-capture-size --max-seq-len-to-capture "
        "--attention-backend --moe-backend --mamba-backend --all2all-backend",
        "--enforce-eager --disable-custom-all-reduce --disable-cascade-attn "
        "--enable-flashinfer-autotune -O0 -O1 -O2 -O3",
    ),
    **_flags(
        "it tunes vLLM's own engine",
        "--additional-config --distributed-executor-backend --api-server-count "
        "--long-prefill-token-threshold --max-num-partial-prefills --num-scheduler-steps "
        "--mamba-cache-mode --prefix-caching-hash-algo --stream-interval --performance-mode "
        "--mm-encoder-tp-mode --mm-processor-cache-gb --mm-processor-cache-type "
        "--cp-kv-cache-interleave-size --safetensors-load-strategy --model-loader-extra-config "
        "--data-parallel-rpc-port",
        "--async-scheduling --enable-chunked-prefill --disable-hybrid-kv-cache-manager "
        "--disable-frontend-multiprocessing --enable-eplb --skip-mm-profiling",
    ),
    **_flags(
        "only warnings and errors are logged",
        "--uvicorn-log-level --max-log-len",
        "--disable-log-requests --enable-log-requests --disable-log-stats "
        "--disable-uvicorn-access-log --use-tqdm-on-load",
    ),
    **_flags(
        "that is always so",
        switches="--enable-auto-tool-choice --enable-reasoning --enable-prompt-tokens-details "
        "--exclude-tools-when-tool-choice-none --disable-fastapi-docs",
    ),
    **_flags("llguidance enforces every schema", "--guided-decoding-backend"),
    **_flags("a request may ask for up to 20", "--max-logprobs"),
    **_flags(
        "the server fetches no file or URL", "--allowed-local-media-path --allowed-media-domains"
    ),
    **_flags(
        "recurrent states are always float32",
        "--mamba-cache-dtype --mamba-ssm-cache-dtype",
        harmless=("auto", "float32"),
    ),
    **_flags("the attention cache has the type of --dtype", "--kv-cache-dtype", harmless=("auto",)),
    **_flags(
        "the checkpoint's files say how it is read",
        "--load-format --config-format --tokenizer-mode --model-impl --runner --task",
        harmless=("auto", "safetensors", "hf", "generate"),
    ),
    **_flags(
        "a template is given each message's content as text",
        "--chat-template-content-format",
        harmless=("auto", "string"),
    ),
    **_flags("requests run in order of arrival", "--scheduling-policy", harmless=("fcfs",)),
    **_flags(
        "log-probabilities come from the raw logits", "--logprobs-mode", harmless=("raw_logprobs",)
    ),
    **_flags(
        "only a repository's main branch is fetched. For another, download it and give its folder",
        "--revision --tokenizer-revision --code-revision",
        harmless=("main",),
    ),
    **_flags("the tokenizer is the one in the checkpoint's folder", "--tokenizer", harmless=()),
    **_flags("$HF_HUB_CACHE says where downloads go", "--download-dir", harmless=()),
    **_flags(
        "adapters are not loaded. Merge them into the checkpoint",
        "--lora-modules --max-loras --max-lora-rank",
        "--enable-lora",
        harmless=(),
    ),
    **_flags(
        "no plug-in's code is run",
        "--tool-parser-plugin --reasoning-parser-plugin --logits-processors --middleware",
        harmless=(),
    ),
    **_flags(
        "the server speaks plain HTTP, so that is for a proxy in front of it",
        "--ssl-keyfile --ssl-certfile --ssl-ca-certs --ssl-cert-reqs --allowed-origins --root-path "
        "--uds",
        harmless=(),
    ),
    **_flags("process 0 takes the requests, and no other does", switches="--headless"),
    **_flags(
        "separate prefill and decode pools are planned only", "--kv-transfer-config", harmless=()
    ),
    **_flags(
        "replicas are spread over hosts by --nnodes, --node-rank and --master-addr",
        "--data-parallel-address --data-parallel-size-local --data-parallel-start-rank",
        harmless=(),
    ),
    **_flags(
        "a model's images are prepared as its own files say",
        "--mm-processor-kwargs",
        harmless=(),
    ),
    **_flags("the limits on images are fixed", "--limit-mm-per-prompt", "--language-model-only"),
}
