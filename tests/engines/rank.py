"""What a test can ask of one of vLLM's ranks. Only worker processes import this."""

from tests.engines import gpu_vllm

# isort: split
import contextlib
import gc
import itertools
import logging.handlers
import os
import sys
from unittest import mock

import torch
import torch.nn.functional as F
import vllm
import vllm.model_executor.models.deepseek_v2
import vllm.model_executor.models.qwen3_5
import vllm.model_executor.models.transformers.causal  # Once, before the workers fork.
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader import utils as loader_utils

import jdelta
from jdelta.backends.host.buffers import FlatBuffers
from jdelta.store.endpoint import Endpoint
from jdelta.torch import batches, buffers, eager
from jdelta.vllm import plan
from tests.engines import cold_start, loading


def causal_attention(layer, *qkv):
    """Stands in for a kernel that the wheel lacks. Each is [tokens, heads * width]."""
    by_head = (x.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for x in qkv)
    mixed = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


class Rank:
    def __init__(self, index, count, folder, gpu):
        os.environ["VLLM_CACHE_ROOT"] = str(folder)
        torch.set_num_threads(1)
        gpu_vllm.become(gpu)
        self._index = index
        self._count = count
        self._folder = folder
        self._engine = None
        self._patches = contextlib.ExitStack()
        self._faults = contextlib.ExitStack()
        self._log = logging.handlers.BufferingHandler(1000)
        self._log.setLevel(logging.WARNING)
        self._log.addFilter(lambda record: record.name == "jdelta")
        logging.getLogger("jdelta").addHandler(self._log)

    def start(self, folder, *, variant=None, as_a_device=False, **settings):
        """Loads a model, and makes its engine. `variant` is given each model as it is built."""
        gc.freeze()  # vLLM collects twice at each load, which takes a second if it sees everything.
        self.mend()
        self._patches.close()
        if self._engine:
            self._engine.shutdown()
        if as_a_device:
            self._patches.enter_context(
                mock.patch.object(buffers, "programs_for", return_value=eager)
            )
        if variant:  # vLLM calls this last, when it builds a model.
            self._patches.enter_context(
                mock.patch.object(loader_utils, "record_metadata_for_reloading", variant)
            )
        self._settings = settings
        self._config = loading.configure(folder, self._count, **settings)
        loading.join(self._config, self._index, self._folder)
        self._model = loading.load(self._config)
        self._log.flush()
        self._engine = loading.engine_for(self._config, self._model)

    def init(self, **info):
        self._engine.init_transfer_engine(self._engine.parse_init_info(info))

    def update(self, **info):
        loading.update(self._engine, info)
        return self.version()

    def version(self):
        return self._engine.subscriber.version

    def bits(self):
        return cold_start.bits(self._model)

    def addresses(self):
        return cold_start.addresses(self._model)

    def differences(self, folder):
        """The paths at which it differs from a model that vLLM has just loaded from `folder`."""
        settings = self._settings | {"load_format": "auto"}
        cold = loading.load(loading.configure(folder, self._count, **settings))
        return cold_start.differing(self.bits(), cold_start.bits(cold))

    def expert_kernels(self):
        methods = (vars(x.quant_method) for x in self._model.modules() if hasattr(x, "w2_weight"))
        return {x.get("fp8_backend", x.get("unquantized_backend")).name for x in methods}

    def is_damaged(self):
        return self._engine.subscriber.is_damaged

    def plan_id(self):
        return id(self._engine.subscriber.weights.plan)

    def discard_weights(self):
        """As a sleep at level 2 does."""
        self._engine.forget_weights(are_discarded=True)
        for parameter in self._model.parameters():
            if parameter.ndim:
                parameter.data.fill_(1)

    def update_unless_last(self, **info):
        """The last rank's engine has failed before its workers were sent the update."""
        if self._index < self._count - 1:
            return self.update(**info)
        return self._engine.abstain("its cache was not reset")

    def bytes_read(self):
        return self._engine.subscriber._stream.store.bytes_read

    def uploads_in_prefetch(self, version):
        with mock.patch.object(batches.PointBatch, "to", autospec=True) as upload:
            assert self._engine.subscriber.prefetch(version).result(60) == version
        return upload.call_count

    def repacks_in_update(self, **info):
        convert = fp8.convert_to_fp8_moe_kernel_format
        with mock.patch.object(fp8, "convert_to_fp8_moe_kernel_format", wraps=convert) as repack:
            self.update(**info)
        return repack.call_count

    def warnings(self):
        return [record.getMessage() for record in self._log.buffer]

    def has_jax(self):
        return "jax" in sys.modules

    def wait_for_prefetch(self):
        running = self._engine.subscriber._prefetch
        return running and running.future.result(60)

    def alter(self, ending, place):
        """Flips a bit of the last tensor whose path has that ending, on the last rank alone."""
        if self._index == self._count - 1:
            found = cold_start.reachable(self._model)
            tensor = found[max(path for path in found if path.endswith(ending))].detach()
            tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)[place] ^= 1

    def fail_to_compute(self, times):
        """The last rank alone fails that often, once it has written what its layers compute."""
        if self._index == self._count - 1:
            failures = [torch.OutOfMemoryError("no room")] * times
            run_hooks = plan.RankPlan.run_hooks

            def failing(self):
                if failures:
                    raise failures.pop()
                run_hooks(self)

            self._faults.enter_context(mock.patch.object(plan.RankPlan, "run_hooks", failing))

    def cut_off(self):
        """The last rank alone can no longer read any weights from the store."""
        request = Endpoint.request

        def failing(endpoint, verb, key, send):
            if key.endswith(".safetensors"):
                raise jdelta.StoreError("the link is down")
            return request(endpoint, verb, key, send)

        if self._index == self._count - 1:
            self._faults.enter_context(mock.patch.object(Endpoint, "request", failing))

    def fail_to_patch(self, after):
        """Every XOR of a whole piece fails, after that many, and so does undoing those."""
        xor = FlatBuffers.xor
        count = itertools.count()

        def failing(*args):
            if next(count) >= after:
                raise MemoryError("no room")
            xor(*args)

        self._faults.enter_context(mock.patch.object(FlatBuffers, "xor", failing))

    def mend(self):
        self._faults.close()

    def change(self, change):
        """Gives `change` the live model and its config."""
        change(self._model, self._config)

    def restart_after(self, change):
        """Makes another engine, after a `change`."""
        self.change(change)
        self._engine = loading.engine_for(self._config, self._model)

    def load_drafter(self, policy, drafter, method):
        """The parameters of a drafter that vLLM has loaded, in float32."""
        gc.freeze()
        self._patches.close()
        config = loading.configure(policy, self._count, dtype="float32")
        speculative = vllm.config.SpeculativeConfig(
            model=str(drafter),
            method=method,
            num_speculative_tokens=2,
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
        )
        loading.join(config, self._index, self._folder)
        config.speculative_config = speculative
        self._model = loading.load(config, speculative.draft_model_config)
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
