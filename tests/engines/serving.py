"""Real `vllm serve` processes on loopback, and a run for them to follow."""

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import torch

import jdelta
from tests.engines.weights import as_numpy, tiny
from tests.servers import free_port, wait_for

ROOT = pathlib.Path(__file__).parents[2]
# How `cpu_serving` must be configured, as `LLM` takes it.
ON_A_CPU = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 24,
    "worker_cls": "vllm.v1.worker.cpu_worker.CPUWorker",
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
PLUG_IN = ("--weight-transfer-config", '{"backend": "jdelta"}')
PROMPT = list(range(3, 100)) * 3  # Several blocks of the prefix cache.
ROUNDING = 0.05  # Of a logit. In bf16, vLLM breaks near ties its own way.

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment(cache):
    return os.environ | {
        "PYTHONPATH": str(ROOT),
        "VLLM_CACHE_ROOT": str(cache),
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # So that an engine has the stand-ins too.
        "TORCHDYNAMO_DISABLE": "1",  # The sampler would compile for a minute.
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


def tiny_model(seed=0):
    return tiny("qwen3", seed, max_position_embeddings=2048)


def logits_for(weights, prompt, tokens):
    """[tokens, vocab], according to Transformers."""
    model = tiny_model().float()
    model.load_state_dict(weights)
    with torch.no_grad():
        return model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, -len(tokens) :]


def regret(weights, prompt, tokens):
    """How far a token's logit lies below the best, at worst."""
    logits = logits_for(weights, prompt, tokens)
    return (logits.amax(-1) - logits[range(len(tokens)), tokens]).max().item()


def logprobs_error(weights, prompt, turn, temperature=1.0):
    """How far a turn's log-probabilities are from those after temperature alone, at worst."""
    logprobs = (logits_for(weights, prompt, turn.token_ids) / temperature).log_softmax(-1)
    expected = logprobs[range(len(turn.token_ids)), turn.token_ids]
    return (expected - torch.tensor(turn.logprobs)).abs().max().item()


class Run:
    """A trainer whose every step changes enough weights to change what the model says."""

    def __init__(self, folder, **options):
        self.url = str(folder)
        self.trees = []
        self.digests = []
        self._publisher = jdelta.Publisher(self.url, **options)

    def step(self):
        """Publishes a version, and returns its number."""
        last = self.trees[-1] if self.trees else tiny_model(seed=1).state_dict()
        torch.manual_seed(len(self.trees))
        return self.publish(
            {k: torch.where(torch.rand(x.shape) < 0.1, -x, x) for k, x in last.items()}
        )

    def publish(self, tree, metadata=None):
        report = self._publisher.publish(as_numpy(tree), 10 * len(self.trees), metadata).result()
        self.trees.append(tree)
        self.digests.append(report.digest)
        return report.version

    @contextlib.contextmanager
    def unreadable(self):
        """Hides every file of weights, for a while."""
        parts = list(pathlib.Path(self.url).rglob("*.safetensors"))
        hidden = [part.rename(part.with_suffix(".hidden")) for part in parts]
        try:
            yield
        finally:
            for file, part in zip(hidden, parts, strict=True):
                file.rename(part)

    def close(self):
        self._publisher.close()


class Vllm:
    """A `vllm serve` process, which can be killed and started again at the same address."""

    def __init__(self, folder, *flags, **variables):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._log = folder.parent / f"vllm-{port}.log"
        self._key = variables.get("VLLM_API_KEY", "")
        self._variables = environment(folder.parent) | {"VLLM_SERVER_DEV_MODE": "1"} | variables
        self._command = [sys.executable, "-m", "tests.engines.cpu_serving", "serve", str(folder)]
        self._command += ["--host", "127.0.0.1", "--port", str(port), *flags]
        self._command += ["--served-model-name", "tiny", "--enable-prompt-tokens-details"]
        for name, value in ON_A_CPU.items():
            text = value if isinstance(value, str) else json.dumps(value)
            self._command += [f"--{name}"] if value is True else [f"--{name}", text]
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command, env=self._variables, stdout=log, stderr=log, start_new_session=True
            )

    def ready(self):
        def is_up():
            assert self._process.poll() is None, self._log.read_text()[-6000:]
            with contextlib.suppress(OSError):
                return self.ask("health")[0] == 200

        wait_for(is_up, "vLLM", seconds=400)
        return self

    def revive(self):
        """Starts it again if a test has killed it."""
        if self._process.poll() is not None:
            self.start()
        return self.ready()

    def kill(self):
        """Ends it and its engine at once, as the loss of its machine would."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def open(self, route, body=None):
        """Posts `body`, or without one gets the route."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
        return _direct.open(urllib.request.Request(f"{self.url}/{route}", data, headers), None, 300)

    def ask(self, route, body=None):
        """Returns the status and the text of the answer."""
        try:
            with self.open(route, body) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def post(self, route, **body):
        status, text = self.ask(route, body)
        assert status == 200, text
        return text

    def rpc(self, method, **kwargs):
        return json.loads(self.post("collective_rpc", method=method, kwargs=kwargs))["results"][0]

    def status(self):
        return self.rpc("jdelta_status")

    def metric(self, name):
        lines = self.ask("metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def generate(self, count=8, model="tiny"):
        """Returns the tokens after `PROMPT`, and how many of its own came from the cache."""
        answer = json.loads(self.post("v1/completions", **request(count, model)))
        (choice,) = answer["choices"]
        assert (choice["finish_reason"], len(choice["token_ids"])) == ("length", count)
        return choice["token_ids"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    def generate_around(self, action, model="tiny", count=1000):
        """Calls `action` after a long request's first token. Returns its tokens and versions."""
        body = request(count, model) | {"stream": True, "return_weight_versions": True}
        with self.open("v1/completions", body) as response:
            chunks = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
            choices = next(chunks)["choices"]
            action()
            choices += [chunk["choices"][0] for chunk in chunks]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        assert (choices[-1]["finish_reason"], len(tokens)) == ("length", count)
        return tokens, choices[-1]["weight_versions"]


def request(count=8, model="tiny"):
    return {
        "model": model,
        "prompt": PROMPT,
        "max_tokens": count,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
