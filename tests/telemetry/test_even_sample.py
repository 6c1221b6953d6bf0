import numpy as np
import pytest

from jaxrl.telemetry.even_sample import EvenSample


@pytest.mark.parametrize("calls", [1, 7, 1000, 1500])
@pytest.mark.parametrize(("most", "stride"), [(1000, 1), (999, 2), (100, 16)])
def test_it_keeps_the_densest_series_that_fits_however_it_is_fed(calls, most, stride):
    sample = EvenSample(most)
    for items in np.array_split(np.arange(1000), calls):
        sample.add(items)
    assert sample.values == list(range(0, 1000, stride))
