"""Composing pieces, against NumPy's own views."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jdelta.format import affine
from jdelta.format.affine import Axis, Piece

SHAPES = [(48,), (6, 8), (4, 12), (2, 3, 8), (4, 2, 6)]


@st.composite
def views(draw, is_whole):
    """The positions in an array of 48 that a box of it, transposed, reads."""
    view = np.arange(48).reshape(draw(st.sampled_from(SHAPES)))
    if not is_whole:
        starts = [draw(st.integers(0, size - 1)) for size in view.shape]
        view = view[tuple(slice(at, at + draw(st.integers(1, 8))) for at in starts)]
    return view.transpose(draw(st.permutations(range(view.ndim))))


def piece_of(view):
    steps = (step // view.itemsize for step in view.strides)
    axes = map(Axis, view.shape, steps, affine.strides(view.shape))
    return Piece(int(view.flat[0]), 0, tuple(axes)).tidy()


@given(views(is_whole=True), views(is_whole=False))
def test_a_composition_reads_what_one_view_of_another_does(first, second):
    pieces = affine.compose(piece_of(first), piece_of(second))
    found = np.full(second.size, -1)
    for piece in pieces:
        piece.view(found)[...] = piece.flip().view(np.arange(48))
    assert sum(piece.size for piece in pieces) == second.size
    np.testing.assert_array_equal(found, first.reshape(-1)[second].reshape(-1))


def test_a_view_that_is_no_box_is_not_composed():
    wrapping = Piece(5, 0, (Axis(2, 8, 6), Axis(6, 1, 1)))  # Each row runs into the next.
    assert affine.compose(piece_of(np.arange(48).reshape(6, 8).T), wrapping) is None
