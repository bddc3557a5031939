"""Whether two systems differ on the same queries: 95% intervals from Student's t."""

from typing import Any

import numpy as np
from scipy.stats import t

# A margin for a steady bias between two copies of one model, such as where each lies in memory.
LATENCY_NOISE = 1.1


def difference(ours: np.ndarray, baseline: np.ndarray) -> dict[str, Any]:
    """With one query there is no interval, and nothing is significant."""
    gaps = ours - baseline
    mean = float(gaps.mean())
    if len(gaps) < 2:
        return {"difference": mean, "low": None, "high": None, "significant": False}
    margin = float(t.ppf(0.975, len(gaps) - 1) * gaps.std(ddof=1) / np.sqrt(len(gaps)))
    return {"difference": mean, "low": mean - margin, "high": mean + margin, "significant": abs(mean) > margin}


def speed_up(ours: np.ndarray, baseline: np.ndarray) -> dict[str, Any]:
    """The geometric mean of the baseline's time over ours. It counts if its whole interval is past the noise."""
    logs = difference(np.log(baseline), np.log(ours))
    low, high = (logs[end] if logs[end] is None else float(np.exp(logs[end])) for end in ("low", "high"))
    significant = logs["significant"] and (low > LATENCY_NOISE or high < 1 / LATENCY_NOISE)
    return {"speed_up": float(np.exp(logs["difference"])), "low": low, "high": high, "significant": significant}
