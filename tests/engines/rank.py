"""What a test can ask of one of vLLM's ranks. Only worker processes import this."""

from tests.engines import cpu_vllm

# isort: split
import contextlib
import gc
import logging.handlers
import os
import sys
from unittest import mock

import torch
import torch.nn.functional as F
import vllm
import vllm.model_executor.models.qwen3
import vllm.model_executor.models.transformers.causal  # Once, before the workers fork.
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.platforms import current_platform
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.worker_base import CompilationTimes

import jdelta
from jdelta.store.endpoint import Endpoint
from jdelta.torch import buffers, eager


def bits(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: x.data.contiguous().view(torch.uint8).numpy().tobytes() for name, x in named}


def causal_attention(layer, *qkv):
    """Stands in for a kernel that the wheel lacks. Each is [tokens, heads * width]."""
    by_head = (x.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for x in qkv)
    mixed = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


class Rank:
    def __init__(self, index, count, folder):
        os.environ["VLLM_CACHE_ROOT"] = str(folder)
        torch.set_num_threads(1)
        self._index = index
        self._count = count
        self._folder = folder
        self._engine = None
        self._patches = contextlib.ExitStack()
        self._log = logging.handlers.BufferingHandler(1000)
        self._log.setLevel(logging.WARNING)
        logging.getLogger("jdelta").addHandler(self._log)
        # The wheel lacks the kernel that repacks experts for a CPU. Triton's backend leaves them.
        experts.UnquantizedFusedMoEMethod.process_weights_after_loading = lambda self, layer: None

    def start(self, folder, *, expert_backend="TRITON", as_a_device=False, **settings):
        """Loads a model, and makes its engine."""
        gc.freeze()  # vLLM collects twice at each load, which takes a second if it sees everything.
        self.mend()
        if self._engine:
            self._engine.shutdown()
        if as_a_device:
            self._patches.enter_context(
                mock.patch.object(buffers, "programs_for", return_value=eager)
            )
        self._settings = settings
        self._config = cpu_vllm.configure(folder, self._count, **settings)
        cpu_vllm.join(self._config, self._index, self._folder)
        self._model = cpu_vllm.load(self._config)
        for module in self._model.modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, experts.UnquantizedFusedMoEMethod):
                method.unquantized_backend = UnquantizedMoeBackend[expert_backend]
        self._log.flush()
        self._engine = cpu_vllm.engine_for(self._config, self._model)

    def init(self, **info):
        self._engine.init_transfer_engine(self._engine.parse_init_info(info))

    def update(self, **info):
        cpu_vllm.update(self._engine, info)
        return self.version()

    def version(self):
        return self._engine.subscriber.version

    def bits(self):
        return bits(self._model)

    def addresses(self):
        return [parameter.data_ptr() for parameter in self._model.parameters()]

    def fresh_bits(self, folder):
        """Those of a new model that vLLM has loaded from `folder`."""
        settings = self._settings | {"load_format": "auto"}
        return bits(cpu_vllm.load(cpu_vllm.configure(folder, self._count, **settings)))

    def warnings(self):
        return [record.getMessage() for record in self._log.buffer]

    def has_jax(self):
        return "jax" in sys.modules

    def wait_for_prefetch(self):
        running = self._engine.subscriber._prefetch
        return running and running.future.result(60)

    def alter(self, name, place):
        """Flips one bit, on the last rank alone."""
        if self._index == self._count - 1:
            self._model.get_parameter(name).data.view(torch.int16).view(-1)[place] ^= 1

    def cut_off(self):
        """The last rank alone can no longer read any weights from the store."""
        request = Endpoint.request

        def failing(endpoint, verb, key, send):
            if key.endswith(".safetensors"):
                raise jdelta.StoreError("the link is down")
            return request(endpoint, verb, key, send)

        if self._index == self._count - 1:
            self._patches.enter_context(mock.patch.object(Endpoint, "request", failing))

    def mend(self):
        self._patches.close()

    def restart_after(self, change):
        """Makes another engine, once `change` has been given the model and its config."""
        change(self._model, self._config)
        self._engine = cpu_vllm.engine_for(self._config, self._model)

    def load_drafter(self, policy, drafter, method):
        """The parameters of a drafter that vLLM has loaded, in float32."""
        gc.freeze()
        config = cpu_vllm.configure(policy, self._count, dtype="float32")
        speculative = vllm.config.SpeculativeConfig(
            model=str(drafter),
            method=method,
            num_speculative_tokens=2,
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
        )
        cpu_vllm.join(config, self._index, self._folder)
        config.speculative_config = speculative
        self._model = cpu_vllm.load(config, speculative.draft_model_config)
        return {name: x.data.numpy() for name, x in self._model.named_parameters()}

    @torch.no_grad()
    def draft(self, embeddings, states, tokens):
        """The drafter's output after the last token: logits for EAGLE-3, and else features."""
        model = self._model
        model.model.embed_tokens.weight[: len(embeddings)] = torch.from_numpy(embeddings)
        is_third = hasattr(model, "combine_hidden_states")
        features = torch.from_numpy(states)
        if is_third:
            features = model.combine_hidden_states(features)
        with mock.patch.object(Attention, "forward", causal_attention):
            output, _ = model(torch.from_numpy(tokens), torch.arange(len(tokens)), features)
        return (model.compute_logits(output) if is_third else output)[-1].numpy()

    def follow_in_llm(self, folder, url, infos):
        """The bits after each update that goes through `LLM`, its executor and its worker."""
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        type(current_platform).uses_standalone_cpu_model_runner = classmethod(lambda cls: True)
        llm = vllm.LLM(
            str(folder),
            skip_tokenizer_init=True,
            enforce_eager=True,
            kv_cache_memory_bytes=1 << 22,
            worker_cls=f"{__name__}.IdleWorker",
            compilation_config={"custom_ops": ["none"]},
            weight_transfer_config={"backend": "jdelta"},
        )
        llm.init_weight_transfer_engine({"init_info": {"url": url}})
        found = []
        for info in infos:
            llm.start_weight_update()
            llm.update_weights({"update_info": info})
            llm.finish_weight_update()
            found += llm.apply_model(bits)
        llm.shutdown_weight_transfer_engine()
        return found


class IdleWorker(CPUWorker):
    """It never runs the model, for which the wheel has no CPU kernels."""

    def _should_warm_up_model(self):
        return False

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)
