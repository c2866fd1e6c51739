"""Rebuilds a publisher's baseline from the stream, after a restart or a lost commit."""

from jdelta.delta.host_copy import HostCopy
from jdelta.delta.hosts import Hosts
from jdelta.delta.scanner import Chunking
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.sync.baseline import Baseline
from jdelta.sync.routes import Router
from jdelta.sync.stream import Stream


def load(stream: Stream, head: Head, commit: Commit, chunking: Chunking, hosts: Hosts) -> Baseline:
    """A collective. Each host reads only what overlaps its own chunks, on any old grid."""
    with hosts.together():
        copy = HostCopy(chunking.homes)
        Router(stream, head, commit, copy.wants).follow(None, copy)
        totals = copy.totals(commit)
    copy.check(commit, hosts.sum(totals))
    with hosts.together():
        return Baseline(chunking, copy.drain())
