"""Processes that stand for vLLM's workers. They are shared, since importing vLLM is slow."""

import multiprocessing
import traceback

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.engines.rank"])
_PATIENCE_SECONDS = 180


class Workers:
    """`workers.NAME(...)` calls that method of a `rank.Rank` in each, and lists what they give."""

    def __init__(self, count, folder, gpu="H100"):
        self.count = count
        self._pipes = []
        self._processes = []
        for index in range(count):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, index, count, folder, gpu))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def outcomes(self, method, *args, **kwargs):
        """What each rank returned, or else raised."""
        for pipe in self._pipes:
            pipe.send((method, args, kwargs))
        assert all(pipe.poll(_PATIENCE_SECONDS) for pipe in self._pipes), f"{method} hangs"
        return [pipe.recv() for pipe in self._pipes]

    def __getattr__(self, method):
        def call(*args, **kwargs):
            found = self.outcomes(method, *args, **kwargs)
            for outcome in found:
                if isinstance(outcome, Exception):
                    raise outcome
            return found

        return call

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(pipe, index, count, folder, gpu):
    from tests.engines.rank import Rank

    rank = Rank(index, count, folder, gpu)
    while True:
        method, args, kwargs = pipe.recv()
        try:
            pipe.send(getattr(rank, method)(*args, **kwargs))
        except Exception as error:
            is_ours = type(error).__module__ == "jdelta.errors"
            sent = error if is_ours else RuntimeError(repr(error))  # Others may not pickle.
            sent.add_note(traceback.format_exc())
            pipe.send(sent)
