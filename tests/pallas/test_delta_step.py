"""The kernel for one token of the gated delta rule, interpreted with race detection."""

import pytest

from jdelta.engine.recurrent import check_step_kernel
from tests.pallas.test_paged_attention import interpreted, needs_interpreter


@needs_interpreter
def test_it_matches_the_chunked_rule_and_a_wrong_one_does_not(monkeypatch):
    from jdelta.pallas import delta_step

    interpreted(check_step_kernel, 64, 128)
    monkeypatch.setattr(delta_step, "advance", lambda matrices, *inputs: (inputs[4], matrices))
    with pytest.raises(RuntimeError, match="differs from XLA"):
        check_step_kernel(64, 128)
