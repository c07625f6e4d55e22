"""The cost model's search, and the rules that it applies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_jit_ops.planning import cost, tiles

FREE = cost.Freedom(splits=True, clusters=True, reorders=True)
SIDES = st.builds(cost.Side, st.integers(1, 2**15), st.booleans(), st.sampled_from([16, 128]))


@given(
    table=st.sampled_from([tiles.HOPPER_16, tiles.HOPPER_8, tiles.PORTABLE[2]]),
    extents=st.builds(cost.Extents, SIDES, SIDES, st.integers(1, 2**16), st.integers(1, 3), st.just(2)),
    sms=st.sampled_from([2, 114, 132]),
)
def test_the_search_skips_nothing_that_would_win(table, extents, sms):
    options = cost._options(table, extents, sms, splits=True)
    times = [cost.estimate(table[index], ways, extents, sms, FREE)[0] for _, index, ways in options]
    assert cost.cheapest(table, extents, sms, FREE)[1] == pytest.approx(min(times))


@pytest.mark.parametrize(
    ("m", "n", "k", "in_order"),
    [(512, 2112, 7168, True), (512, 2112, 1024, False), (256, 4224, 7168, False), (512, 4224, 7168, False)],
)
def test_only_a_long_single_wave_of_many_rows_of_tiles_runs_in_order(m, n, k, in_order):
    (tile,) = [tile for tile in tiles.HOPPER_8 if (tile.rows, tile.cols) == (128, 64)]
    extents = cost.Extents(cost.Side(m, False, 128), cost.Side(n, False, 128), k, 1, 1)
    assert cost.estimate(tile, 1, extents, 132, FREE)[1].in_order == in_order
