"""Follows a stream through `vllm.LLM`, and prints what it generates, as JSON.

`python -m tests.engines.through_llm MODEL STREAM`: a program, as `LLM` makes process groups.
"""

from tests.engines import cpu_serving  # noqa: F401

# isort: split
import json
import sys

import vllm

import jdelta
from tests.engines.serving import ON_A_CPU, PROMPT


def update(llm, **info):
    """Returns the error's message, if there is one."""
    try:
        llm.start_weight_update()
        llm.update_weights({"update_info": info})
        llm.finish_weight_update()
    except jdelta.JdeltaError as error:
        return str(error)
    return None


def generate(llm):
    greedy = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
    (result,) = llm.generate([{"prompt_token_ids": PROMPT}], greedy, use_tqdm=False)
    (output,) = result.outputs
    return {
        "tokens": list(output.token_ids),
        "reason": output.finish_reason,
        "cached": result.num_cached_tokens,
        "version": llm.get_weight_version(),
    }


def prefetch_outcome(worker):
    return worker.weight_transfer_engine.subscriber._prefetch.future.result(120)


def main(folder, url):
    llm = vllm.LLM(
        folder, **ON_A_CPU, async_scheduling=False, weight_transfer_config={"backend": "jdelta"}
    )
    llm.sleep(level=2)
    llm.wake_up()
    seen = {"updates": [], "discarded at first": generate(llm)}
    llm.init_weight_transfer_engine({"init_info": {"url": url, "prefetch": True}})
    for info in ({"version": 0}, {"step": 10}, {}):
        update(llm, **info)
        seen["updates"].append([generate(llm), generate(llm)])

    llm.sleep(level=1)  # While a prefetch waits for the next version.
    seen["prefetched asleep"] = llm.collective_rpc(prefetch_outcome)
    seen["update asleep"] = update(llm)
    llm.wake_up()

    llm.sleep(level=2)
    llm.wake_up()
    seen["discarded"] = generate(llm)
    update(llm, version=1)
    seen["reloaded"] = generate(llm)
    llm.shutdown_weight_transfer_engine()
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
