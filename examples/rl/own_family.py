"""Adds IBM's dense Granite, which is Llama with four multipliers, and samples from it.

python examples/rl/own_family.py [MODEL]
"""

import sys

import jdelta.models
from jdelta.rl import Sampler


def granite_config(hf):
    return jdelta.models.llama_config(
        hf,
        embedding_scale=hf["embedding_multiplier"],
        logit_scale=1 / hf["logits_scaling"],
        options={"attention": hf["attention_multiplier"], "residual": hf["residual_multiplier"]},
    )


class GraniteLayer(jdelta.models.Layer):
    def attention(self, x, rotation, attend):
        # `attend` divides scores by the root of head_dim. Granite's multiplier takes that place.
        scale = self.config.option("attention") * self.config.head_dim**0.5
        y, new = super().attention(x, rotation, lambda queries, kv: attend(scale * queries, kv))
        return self.config.option("residual") * y, new

    def mlp(self, x):
        return self.config.option("residual") * super().mlp(x)


jdelta.models.register("granite", granite_config, layer=GraniteLayer)

if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.3-2b-instruct"
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    [completion] = Sampler.from_pretrained(model).generate([chat], max_new_tokens=32, seed=0)
    print(f"{len(completion.token_ids)} tokens: {completion.text}")
