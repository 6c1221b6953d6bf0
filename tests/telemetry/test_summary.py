import pytest

from jaxrl.telemetry.monitor import DeviceSummary, SampleStatistics, describe_devices


def summarise(samples, in_use=frozenset({0})):
    statistics = SampleStatistics({0: "Card"}, in_use, on_cpu=False)
    for time, step, readings in samples:
        statistics.add(time, step, {f"gpu/0/{name}": value for name, value in readings.items()})
    return statistics.summary()


def busy(*samples):
    return [(time, step, {"utilization_percent": value}) for time, step, value in samples]


def test_the_mean_weighs_samples_by_time():
    (gpu,) = summarise(busy((100, 0, 0), (101, 1, 100), (110, 2, 100))).gpus
    assert gpu.mean_utilization_percent == pytest.approx((50 * 1 + 100 * 9) / 10)


def test_energy_is_the_integral_of_power_and_skips_gaps():
    ramp = [(time, 0, {"power_watts": 10.0 * time}) for time in (0, 1, 4, 10)]
    assert summarise(ramp).gpus[0].energy_joules == pytest.approx(10 * 10**2 / 2)
    after_gap = [(20, 0, {}), (30, 0, {"power_watts": 50.0}), (32, 0, {"power_watts": 50.0})]
    assert summarise(ramp + after_gap).gpus[0].energy_joules == pytest.approx(600)


def test_the_closing_lines():
    readings = {"utilization_percent": 80, "power_watts": 360, "jax_peak_gib": 1.5}
    samples = [
        (0, 0, readings | {"memory_used_gib": 61}),
        (50, 9, readings | {"memory_used_gib": 2}),
    ]
    seconds = {"start-up": 1.26, "training": 600, "waiting on logging": 0}
    assert describe_devices(summarise(samples), seconds) == [
        "Time: start-up 1.3 s, training 10.0 min, waiting on logging 0.0 s.",
        "GPU 0 (Card): mean utilisation 80%, peak memory 1.50 GiB in JAX arrays, "
        "61.00 GiB allocated on the card, energy 5 Wh.",
    ]


def test_a_reading_never_given_is_not_shown_as_zero():
    samples = [(time, 0, {"memory_used_gib": 4}) for time in (0, 9)]
    assert describe_devices(summarise(samples), {}) == [
        "GPU 0 (Card): peak memory 4.00 GiB allocated on the card."
    ]
    assert describe_devices(DeviceSummary(on_cpu=True), {}) == []


@pytest.mark.parametrize(
    ("samples", "in_use", "hinted"),
    [
        (busy((0, 0, 0), (1, 10, 8), (30, 900, 8)), {0}, True),
        (busy((0, 0, 0), (1, 10, 8), (30, 900, 8)), set(), False),  # Someone else's card.
        (busy((0, 0, 0), (1, 10, 8), (2, 20, 8)), {0}, False),  # Too short to tell.
        (busy((0, 50, 0), (90, 50, 0), (91, 60, 95), (99, 900, 95)), {0}, False),  # Compiling.
    ],
)
def test_the_idle_hint(samples, in_use, hinted):
    text = " ".join(describe_devices(summarise(samples, in_use), {}))
    assert ("mostly idle (8% busy" in text) == hinted
    assert ("Hint" in text) == hinted
