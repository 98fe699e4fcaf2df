"""Timing and Markdown output for the benchmarks and the scripts beside them."""

import time


def measure_best_times(*actions, seconds=3.0, max_rounds=9, repeat_below_seconds=20):
    """Return each action's best time. Rounds interleave the actions, so load affects all alike.

    An action is repeated until it has run for ``seconds``, at most ``max_rounds`` times. Its first
    run may compile kernels, so one shorter than ``repeat_below_seconds`` is always repeated.
    """
    times = [[] for _ in actions]
    for round_index in range(max_rounds):
        for action, durations in zip(actions, times, strict=True):
            elapsed = sum(durations)
            if elapsed < seconds or (round_index == 1 and elapsed < repeat_below_seconds):
                time.sleep(0.15)  # until the previous action's BLAS threads stop spinning
                start = time.perf_counter()
                action()
                durations.append(time.perf_counter() - start)
    return [min(durations) for durations in times]


def compute_gram(X):
    """Return the smaller Gram matrix of X, whose time is the lower bound for a fit's."""
    return X.T @ X if len(X) > X.shape[1] else X @ X.T


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
