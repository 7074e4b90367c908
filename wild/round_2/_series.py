"""Generated time series."""

import numpy as np
import pandas as pd

HOURS = 24 * 21


def demand(sites=12):
    """Hourly load: a daily cycle, quieter weekends, and the weather. Sites differ in size."""
    random, hour = np.random.default_rng(0), np.arange(HOURS)
    frames = []
    for site in range(sites):
        daily = np.cos(2 * np.pi * (hour - random.uniform(12, 18)) / 24)
        heat = np.convolve(random.normal(size=HOURS + 11), np.ones(12) / 12**0.5, "valid")
        shape = 0.35 * daily - 0.15 * (hour // 24 % 7 > 4) + 0.08 * heat
        load = random.lognormal(4, 0.7) * np.exp(shape + 0.05 * random.normal(size=HOURS))
        frames.append(pd.DataFrame({"site": str(site), "hour": hour, "heat": heat, "load": load}))
    frame = pd.concat(frames, ignore_index=True)
    return frame.assign(clock=(frame.hour % 24).astype(str))
