"""Rebuilds a publisher's baseline from the stream, after a restart or a lost commit."""

from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.layout.chunking import Chunking
from jdelta.layout.hosts import Hosts
from jdelta.store.stream import Stream
from jdelta.sync.reader import Router
from jdelta.weights.baseline import Baseline
from jdelta.weights.host_copy import HostCopy


def load(stream: Stream, head: Head, commit: Commit, chunking: Chunking, hosts: Hosts) -> Baseline:
    """A collective. Each host reads only what overlaps its own chunks, on any old grid."""
    with hosts.together():
        copy = HostCopy(chunking.homes)
        Router(stream, head, commit, copy.wants).follow(None, copy)
        totals = copy.totals(commit)
    copy.check(commit, hosts.sum(totals))
    with hosts.together():
        return Baseline(chunking, copy.drain())
