"""Lets vLLM generate on a CPU from its CUDA wheel. `python -m` on this is the `vllm` command.

The wheel lacks the CPU build's kernels, so plain PyTorch stands in for them:

- six that keep the batch's books: block tables, slots, inputs, positions and sampled tokens;
- the draw of a token, by the Gumbel-max trick with noise from the request's seed and position;
- the masking of top-k and top-p, for which vLLM's own PyTorch version is used;
- paged attention, with its write to the KV cache and its plan of work;
- the binding of memory to a NUMA node, which here does nothing.

The model runner is vLLM's own for CPUs that have no Triton. `cpu_vllm` has what starting needs.
The routes, the engine, the scheduler, the prefix cache, the worker and LoRA are vLLM's, untouched.
So are temperature, penalties, min-p and log-probabilities, though they are not compiled.
"""

from tests.engines import cpu_vllm  # noqa: F401

# isort: split
import itertools

import numpy as np
import torch
import torch.nn.functional as F
from vllm import _cpu_ops
from vllm.platforms import current_platform
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu import sampler


def spans(requests, starts):
    """Each request's row in the runner's tables, with the slice of the batch that is its own."""
    slices = itertools.starmap(slice, itertools.pairwise(starts.tolist()))
    return zip(requests.tolist(), slices, strict=False)  # The starts are padded.


def gather_block_table(table, output, requests, *_):
    output[: len(requests)] = table[requests]


def compute_slot_mapping(table, slots, requests, starts, positions, block_size, _enabled, padding):
    slots.fill_(padding)
    for row, span in spans(requests, starts):
        blocks = table[row, positions[span] // block_size]
        slots[span] = blocks * block_size + positions[span] % block_size


def prepare_prefill_inputs(inputs, _next, requests, starts, tokens, prefill_lengths, computed):
    for row, span in spans(requests, starts):
        if computed[row] < prefill_lengths[row]:
            inputs[span] = tokens[row, computed[row] :][: span.stop - span.start]


def prepare_pos_seq_lens(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for index, (row, span) in enumerate(spans(requests, starts)):
        positions[span] = computed[row] + torch.arange(span.stop - span.start)
        lengths[index] = positions[span][-1] + 1


def combine_sampled_and_draft_tokens(inputs, requests, last, starts, lengths, prefill_lengths, *_):
    """Returns the places in the batch that need logits. There are no drafts."""
    for index, (row, span) in enumerate(spans(requests, starts)):
        if lengths[index] > prefill_lengths[row]:
            inputs[span.stop - 1] = last[row].item()
    return starts[1 : len(requests) + 1].long() - 1


def post_update(requests, computed, last, bins, sampled, counts, _rejected, starts, tokens, total):
    for index, (row, span) in enumerate(spans(requests, starts)):
        computed[row] += span.stop - span.start
        if counts[index]:
            last[row] = tokens[row, total[row]] = sampled[index, 0]
            total[row] += 1
            if bins is not None:
                bins[row, sampled[index, 0]] += 1


def gumbel_sample(logits, requests, temperatures, seeds, positions, *_):
    """The logits have had their temperature. One of 0 is greedy."""
    scores = logits.to(torch.float32, copy=True)
    for index, row in enumerate(requests.tolist()):
        if temperatures[row]:
            rng = np.random.default_rng([seeds[row].item() % 2**64, positions[index].item()])
            scores[index] += torch.from_numpy(rng.gumbel(size=scores.shape[1]))
    return scores.argmax(-1)


def write_cache(self, layer, key, value, cache, slots):
    """`cache` is [blocks, heads, block size, key and value]."""
    slots, block_size = slots[slots >= 0], cache.shape[2]
    cache[slots // block_size, :, slots % block_size] = torch.cat([key, value], -1)[: len(slots)]


def paged_attention(self, layer, query, key, value, cache, batch, output, **_):
    if batch is None:  # A warm-up.
        return output
    block_size = cache.shape[2]
    for row, span in spans(torch.arange(len(batch.seq_lens)), batch.query_start_loc):
        positions = torch.arange(batch.seq_lens[row])
        cached = cache[batch.block_table[row, positions // block_size], :, positions % block_size]
        keys, values = cached.transpose(0, 1).chunk(2, -1)
        is_visible = positions <= positions[span.start - span.stop :, None]
        output[span] = F.scaled_dot_product_attention(
            query[span].transpose(0, 1), keys, values, is_visible, scale=self.scale, enable_gqa=True
        ).transpose(0, 1)
    return output


for kernel in (
    gather_block_table,
    compute_slot_mapping,
    prepare_prefill_inputs,
    prepare_pos_seq_lens,
    combine_sampled_and_draft_tokens,
    post_update,
    gumbel_sample,
):
    setattr(_cpu_ops, f"{kernel.__name__}_cpu", kernel)
sampler.apply_top_k_top_p = apply_top_k_top_p_pytorch
CPUAttentionBackendImpl.forward = paged_attention
CPUAttentionBackendImpl.do_kv_cache_update = write_cache
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
torch.ops._C.init_cpu_memory_env = lambda nodes: None
type(current_platform).uses_standalone_cpu_model_runner = classmethod(lambda cls: True)

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
