"""Paged attention: the kernel, interpreted with race detection, and the XLA version."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jdelta.models.attention import KV, check_paged_kernel, pack_masks, paged_mask, write_pages
from jdelta.pallas import paged_reference
from jdelta.pallas.paged_reference import PagedMask

needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="interpreting wgmma needs jax 0.12"
)


def interpreted(program, *arrays):
    from jdelta.backends.device import pallas

    return pallas.INTERPRETED.launch(program, *arrays)


@pytest.fixture(params=["xla", pytest.param("pallas", marks=needs_interpreter)])
def attend(request):
    def run(*arrays, span):
        if request.param == "xla":
            return jax.jit(functools.partial(paged_reference.attend, span=span, block=4))(*arrays)
        from jdelta.pallas import paged_attention

        kernel = functools.partial(paged_attention.attend, span=span, runs=2)
        return interpreted(jax.jit(kernel), *arrays)

    return run


def oracle(queries, keys, values, table, lengths, visible, window=None):
    found = []
    for q, pages, length, sees in zip(np.float64(queries), table, lengths, visible, strict=True):
        seen = np.hstack([np.ones((len(sees), length)), sees])
        if window:  # The queries are then all the new tokens.
            positions = np.r_[:length, length + sees.sum(1) - 1]
            seen *= positions[length:, None] - positions < window
        k, v = (np.hstack(np.float64(x)[pages])[:, : seen.shape[1]] for x in (keys, values))
        weights = np.exp(np.einsum("hgnd,hkd->hgnk", q, k) / q.shape[-1] ** 0.5) * seen
        found.append(np.einsum("hgnk,hkd->hgnd", weights / weights.sum(-1, keepdims=True), v))
    return np.stack(found)


def random_tree(rng, nodes):
    visible = np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        visible[node] |= visible[rng.integers(node)]
    return visible


@pytest.mark.parametrize(
    ("lengths", "heads", "count", "span", "width"),
    [
        pytest.param([0, 63, 64, 600], 1, 1, 1, 128, id="plain"),
        pytest.param([60, 130], 2, 8, 8, 64, id="a tree across two pages"),
        pytest.param([50], 1, 32, 32, 128, id="several tiles of queries"),
        pytest.param([120], 1, 4, 12, 128, id="only a tree's last nodes"),
    ],
)
def test_it_matches_dense_attention(rng, attend, lengths, heads, count, span, width):
    rows, most = len(lengths), (max(lengths) + span) // 64 + 1
    table = np.int32(rng.permutation(rows * most).reshape(rows, most))
    table[:, 0] = table[0, 0]  # As when a group shares its prompt.
    queries = (2 * rng.normal(size=(rows, heads, 3, count, width))).astype(jnp.bfloat16)
    keys, values = rng.normal(size=(2, table.size, heads, 64, width)).astype(jnp.bfloat16)
    visible = np.stack([random_tree(rng, span)[-count:] for _ in lengths])
    mask = PagedMask(table, np.int32(lengths), pack_masks(jnp.asarray(visible)))
    expected = oracle(queries, keys, values, table, lengths, visible)
    np.testing.assert_allclose(attend(queries, keys, values, mask, span=span), expected, atol=0.03)


@pytest.mark.parametrize(("window", "width"), [(3, 64), (100, 256)])
def test_a_window_reads_no_page_that_has_left_it(rng, attend, window, width):
    lengths, table = np.int32([0, 163, 290]), np.arange(1, 16, dtype=np.int32).reshape(3, 5)
    queries = (2 * rng.normal(size=(3, 1, 2, 8, width))).astype(jnp.bfloat16)
    keys, values = rng.normal(size=(2, 16, 1, 64, width)).astype(jnp.bfloat16)
    visible = np.stack([random_tree(rng, 8) for _ in lengths])
    expected = oracle(queries, keys, values, table, lengths, visible, window)
    values[0] = np.nan
    table[np.arange(5) < (lengths[:, None] + 1 - window) // 64] = 0
    mask = paged_mask(*map(jnp.asarray, (table, lengths, visible)), window)
    np.testing.assert_allclose(attend(queries, keys, values, mask, span=8), expected, atol=0.03)


@needs_interpreter
def test_the_check_at_first_use_tells_a_wrong_kernel(monkeypatch):
    from jdelta.pallas import paged_attention

    interpreted(check_paged_kernel, 1, 64, "float16", [32])
    monkeypatch.setattr(paged_attention, "attend", lambda queries, *_, **__: queries)
    with pytest.raises(RuntimeError, match="differs from XLA"):
        check_paged_kernel(7, 128, "bfloat16")


def test_writing_crosses_pages_and_stores_no_nan():
    pages = KV(*jnp.zeros((2, 4, 1, 2, 1)))
    new = jnp.array([1, np.nan, 3]).reshape(1, 1, 3, 1)
    written = write_pages(pages, jnp.array([[3, 1]]), jnp.array([1]), KV(new, -new))
    assert written.keys.reshape(4, 2).tolist() == [[0, 0], [0, 3], [0, 0], [0, 1]]
    assert written.values.sum() == -4
