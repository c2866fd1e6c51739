"""How much a worker that trains the drafter slows the trainer, and a worker that is still sampling.

Whole runs are too noisy to show a few per cent. So each job repeats one piece of work, while the
drafter's training is stopped and continued in turn. Cores and priorities are those of two local
workers. Needs Linux.

    python -m benchmarks.idle
"""

import json
import multiprocessing
import os
import signal
import statistics

import jax
import numpy as np

from benchmarks.job import episode, loaded_learner
from benchmarks.probes import timed
from jdelta.cli import recipe
from jdelta.drafter import eagle
from jdelta.drafter.eagle import EagleConfig
from jdelta.drafter.training import DrafterTrainer, RecordedSequence, ReplayBuffer
from jdelta.engine.policy import Policy
from jdelta.models import sharding
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import GRPOConfig, Sampler
from jdelta.rl.grpo.packing import BatchShapes, weigh

TOKENS = list(range(100, 132))


def drafter_training():
    policy, buffer = Policy(HFCheckpoint(recipe.DEFAULT_MODEL)), ReplayBuffer(1024)
    config = policy.config
    states = np.random.default_rng(0).normal(size=(63, config.hidden_size))
    buffer.add(RecordedSequence(np.int32(2 * TOKENS), np.float32(states), len(TOKENS)))
    vocab = np.arange(eagle.default_vocab(config))
    trainer = DrafterTrainer(eagle.initial(EagleConfig.eagle1(config), vocab, policy.params))
    return lambda: trainer.update(buffer, config, policy.params, 0.1)


def learning():
    args = GRPOConfig(per_device_train_batch_size=4, num_generations=4, max_completion_length=32)
    played = [episode(TOKENS, TOKENS, [-1.0] * len(TOKENS), advantage=i) for i in range(4)]
    checkpoint = HFCheckpoint(recipe.DEFAULT_MODEL)
    shapes = BatchShapes.of(args, sharding.make_mesh(), len(TOKENS), checkpoint.config)
    learner = loaded_learner(checkpoint, args, shapes, weigh(played, args))

    def step():
        learner.differentiate(1)
        learner.apply(args.learning_rate)
        jax.block_until_ready(learner.state)

    return step


def sampling():
    sampler = Sampler.from_pretrained(recipe.DEFAULT_MODEL)
    return lambda: sampler.generate([TOKENS[:1]], max_new_tokens=12, eos_token_ids=[])


def serve(job, cores, pipe):
    """Times the job once for each message. None means to repeat it for ever."""
    if cores:
        os.sched_setaffinity(0, cores)
    if job is drafter_training:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    work = job()
    work()
    pipe.send(None)
    while pipe.recv():
        pipe.send(timed(work)[1])
    while True:
        work()


def main(pairs=24):
    context, cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
    half, processes, pipes = len(cores) // 2, {}, {}
    try:
        for job, own in {
            drafter_training: cores[:half],
            sampling: cores[half:],
            learning: None,
        }.items():
            pipes[job], theirs = context.Pipe()
            processes[job] = context.Process(target=serve, args=(job, own, theirs))
            processes[job].start()
            theirs.close()
        for pipe in pipes.values():
            pipe.recv()
        pipes[drafter_training].send(None)

        def seconds(job, drafter_signal):
            os.kill(processes[drafter_training].pid, drafter_signal)
            pipes[job].send(True)
            return pipes[job].recv()

        for job in (learning, sampling):
            ratios = [
                seconds(job, signal.SIGCONT) / seconds(job, signal.SIGSTOP) for _ in range(pairs)
            ]
            print(json.dumps({job.__name__: {"quartiles": statistics.quantiles(ratios)}}))
    finally:
        for process in processes.values():
            process.kill()


if __name__ == "__main__":
    main()
