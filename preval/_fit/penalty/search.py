"""Searches for the λ of least loss, with an ask-and-tell interface."""

import math
import weakref
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple, Protocol

from preval._sources.sizing import is_wide

# An exponent counts decades from the Gram matrix's mean eigenvalue.
_MIN_EXPONENT, _MAX_EXPONENT = -10.0, 3.0
_PROBE, _DEEP_PROBE = -5.0, -8.5  # below the plateaus that strong and very strong factors make
_STRIDE = 0.75  # a valley is a few of these wide
_LONG_STRIDE = 1.5 * _STRIDE  # for when the first evaluations were not near the valley
_LATTICE_STEP = _STRIDE / 2  # coarse, so that the searches of many targets share their solves
_MAX_INTERVAL = 1.3  # decades: no valley fits between evaluations that are closer
_STEEP = 6  # tolerances by which the loss changes between evaluations on a steep slope
_MAX_LOSS_RATIO = 1.1  # to the least loss: beyond it, variance outweighs any hidden signal
_BULK_FRACTION = 0.04  # a step that frees this fraction of the directions has reached their bulk
_MAX_EVALUATIONS = 20
# If a stride down leaves this fraction of the suppressed directions suppressed, most of them have
# eigenvalues well below λ. The loss then says nothing yet about their signal.
_STILL_SUPPRESSED = 0.85
NEARLY_FULL_RANK = 0.1  # the fraction of the directions that such a fit suppresses
# Fitting this many more degrees of freedom for each residual one adds as much to the variance.
_NEGLIGIBLE_FREEDOM = 0.02


class Proposal(NamedTuple):
    penalty: float
    exponent: float = 0.0
    """Where the search chose it."""

    @property
    def needs_clear_gain(self) -> bool:
        return self.exponent <= _PROBE

    @property
    def is_optional(self) -> bool:
        """Whether it is only a probe, so that the search can continue if its solve fails."""
        return self.exponent == _PROBE


class Spectrum(NamedTuple):
    """What is known of the Gram matrix's eigenvalues before any λ is evaluated."""

    row_count: int
    feature_count: int
    mean: float
    has_eigenvalue_below: Callable[[float], bool]


class Search(Protocol):
    def ask(self) -> list[Proposal]:
        """Return the penalties to evaluate next, which are none when the search is over."""

    def tell(self, proposal: Proposal, loss: float, residual_trace: float) -> None:
        """Record each evaluation in turn. One that failed has an infinite loss."""

    def compute_tolerance(self, loss: float) -> float:
        """Return the smallest gain on this loss that matters."""

    @property
    def first_loss(self) -> float | None:
        """The first loss, if another search's first loss can be compared with it."""

    @property
    def is_abandoned(self) -> bool:
        """Whether it stopped because its first loss was not clearly under a reference."""


class GridSearch:
    """Evaluates exactly these penalties, in this order."""

    first_loss, is_abandoned = None, False

    def __init__(self, penalties: list[float]) -> None:
        self._proposals = map(Proposal, penalties)

    def ask(self) -> list[Proposal]:
        return [*islice(self._proposals, 1)]

    def tell(self, proposal: Proposal, loss: float, residual_trace: float) -> None:
        """The next penalty does not depend on the last one's result."""

    def compute_tolerance(self, loss: float) -> float:
        return 0.0


class AdaptiveSearch:
    """Brackets the minimum, refines it by parabolic interpolation, and probes below plateaus.

    The loss is flat wherever λ is far from every eigenvalue, so a plateau ends the search only if
    the spectrum has nothing below it.
    """

    def __init__(
        self,
        spectrum: Spectrum,
        compute_tolerance: Callable[[float], float],
        reference_loss: float | None = None,
    ) -> None:
        self._spectrum, self._reference_loss = spectrum, reference_loss
        self._compute_tolerance = compute_tolerance
        self._n, self._p = spectrum.row_count, spectrum.feature_count
        self._rank = min(self._n - 1, self._p)
        # Ridge needs most penalty where n = p, and least squares is at its worst. Rounding makes
        # fits with nearly equal shapes evaluate the same λ.
        imbalance = min(abs(math.log10(self._n / self._p)), 2)
        self._first = round(16 * (0.25 - 0.4 * imbalance)) / 16
        self._losses: dict[float, float] = {}
        # Σλ/(eigenvalue + λ): the number of the data's directions that each λ suppresses.
        self._suppressed: dict[float, float] = {}
        # A strong reference would make a cycle, which keeps the Gram matrix alive after the fit.
        self._exponents = AdaptiveSearch._generate_exponents(weakref.proxy(self))

    def ask(self) -> list[Proposal]:
        # The first two do not depend on any result, unless the first can end the search.
        count = 1 if self._losses or self._reference_loss is not None else 2
        exponents = islice(self._exponents, count * (len(self._losses) < _MAX_EVALUATIONS))
        return [Proposal(self._spectrum.mean * 10**exponent, exponent) for exponent in exponents]

    def tell(self, proposal: Proposal, loss: float, residual_trace: float) -> None:
        previous = min(self._suppressed.values(), default=0)
        suppressed = max(residual_trace - (self._n - 1 - self._rank), 0)
        if loss == math.inf and previous > self._rank / 2:
            suppressed = previous  # a failure frees nothing, so the search must go lower
        self._losses[proposal.exponent], self._suppressed[proposal.exponent] = loss, suppressed

    def compute_tolerance(self, loss: float) -> float:
        return self._compute_tolerance(loss)

    @property
    def first_loss(self) -> float | None:
        is_on_plateau = self._stays_suppressed(self._first - _STRIDE, self._first, self._rank / 2)
        return None if is_on_plateau else self._losses[self._first]

    @property
    def is_abandoned(self) -> bool:
        if (reference := self._reference_loss) is None:
            return False
        return math.inf > self._losses[self._first] > reference - self.compute_tolerance(reference)

    def _generate_exponents(self) -> Iterator[float]:
        yield self._first
        if self.is_abandoned:
            return
        yield self._first - _STRIDE
        yield from self._descend()
        min_loss = min(self._losses.values())
        if min(self._losses) > _PROBE + 1 and self._has_hidden_spectrum():
            yield _PROBE
        if min(self._losses) > _DEEP_PROBE + 1 and self._is_mostly_suppressed():
            yield _DEEP_PROBE
        while (exponent := self._find_unexplored()) is not None:
            yield exponent
        if min(self._losses.values()) < min_loss:
            yield from self._descend()

    def _descend(self) -> Iterator[float]:
        while (exponent := self._step_downhill()) is not None and exponent not in self._losses:
            yield exponent

    def _step_downhill(self) -> float | None:
        """Return the next exponent near the best so far, or None if no gain is predicted there."""
        losses, exponents = self._losses, sorted(self._losses)
        best = min(reversed(exponents), key=losses.__getitem__)
        index, stride = exponents.index(best), _STRIDE if len(exponents) < 3 else _LONG_STRIDE
        tolerance = self.compute_tolerance(losses[best])
        if index == 0:
            is_flat = losses[exponents[1]] - losses[best] < tolerance and (
                self._suppressed[best] < NEARLY_FULL_RANK * self._rank
                or self._stays_suppressed(best, exponents[1], 0)  # the probe gets there sooner
            )
            return None if is_flat else max(best - stride, _MIN_EXPONENT)
        if index == len(exponents) - 1:
            # The first two may both be on the lower plateau, so a third is always evaluated.
            is_flat = best > self._first and losses[exponents[-2]] - losses[best] < tolerance
            return None if is_flat else min(best + stride, _MAX_EXPONENT)
        lower, upper = exponents[index - 1], exponents[index + 1]
        if losses[lower] + losses[upper] == math.inf:
            return None
        lower_slope = (losses[best] - losses[lower]) / (best - lower)
        upper_slope = (losses[upper] - losses[best]) / (upper - best)
        curvature = (upper_slope - lower_slope) / (upper - lower)
        exact = (lower + best) / 2 - lower_slope / (2 * curvature)
        vertex = self._round(exact)
        if curvature * (vertex - exact) ** 2 > tolerance / 2:  # the valley is too narrow for that
            vertex = self._round(exact, _LATTICE_STEP / 4)
        if curvature * (exact - best) ** 2 >= tolerance:
            return vertex
        # Between distant evaluations on steep slopes, the valley need not be a parabola.
        second = lower if losses[lower] < losses[upper] else upper
        is_steep = max(losses[lower], losses[upper]) - losses[best] > _STEEP * tolerance
        return self._round((best + second) / 2) if is_steep and abs(second - best) > 1 else None

    def _round(self, exponent: float, step: float = _LATTICE_STEP) -> float:
        return self._first + round((exponent - self._first) / step) * step

    def _has_hidden_spectrum(self) -> bool:
        lowest, next_lowest = sorted(self._losses)[:2]
        if self._is_bulk_noise(lowest, next_lowest) and is_wide(self._n, self._p):
            return False
        if self._stays_suppressed(lowest, next_lowest, 0.5):
            return True
        if self._suppressed[lowest] < 0.5:  # less than half a direction is left
            return False
        # A few directions, such as the difference of two near-equal columns, are lost in that
        # count. Testing for them directly is cheap on tall data, beside scoring the rows.
        if is_wide(self._n, self._p):
            # The test costs as much as the probe, and only nearly square data has such directions.
            is_competitive = self._losses[lowest] <= _MAX_LOSS_RATIO * min(self._losses.values())
            return self._p < 3 * self._n and is_competitive
        # Even independent columns have eigenvalues down to the Marchenko-Pastur edge.
        edge = 2 * math.log10(1 - math.sqrt(self._p / self._n))
        exponent = min(lowest - 0.5, edge - 1.25)
        return self._spectrum.has_eigenvalue_below(self._spectrum.mean * 10**exponent)

    def _is_bulk_noise(self, lowest: float, next_lowest: float) -> bool:
        """Return whether a deep valley lies above the bulk of the spectrum, which only hurts."""
        best = min(self._losses, key=self._losses.__getitem__)
        depth = self._losses[max(self._losses)] - self._losses[best]
        is_valley = best > lowest and depth > _STEEP * self.compute_tolerance(self._losses[best])
        suppressed, rank = self._suppressed[lowest], self._rank
        freed = self._suppressed[next_lowest] - suppressed
        return is_valley and suppressed > rank / 2 and freed > _BULK_FRACTION * rank

    def _stays_suppressed(self, low: float, high: float, min_count: float) -> bool:
        expected = self._suppressed[high] * _STILL_SUPPRESSED ** ((high - low) / _STRIDE)
        return self._suppressed[low] > max(expected, min_count)

    def _is_mostly_suppressed(self) -> bool:
        lowest = min(self._losses)
        return lowest < _PROBE + 1 and self._suppressed[lowest] > self._rank / 2

    def _find_unexplored(self) -> float | None:
        """Return an exponent that may lie in another valley, between or below the evaluations."""
        for low, high in pairwise(sorted(self._losses)):
            freed = self._suppressed[high] - self._suppressed[low]
            residual_trace = self._n - 1 - self._rank + self._suppressed[low]
            if high - low > _MAX_INTERVAL and freed > _NEGLIGIBLE_FREEDOM * max(residual_trace, 1):
                return self._round((low + high) / 2)
        lowest, next_lowest = sorted(self._losses)[:2]
        gain = self._losses[next_lowest] - self._losses[lowest]
        is_falling = gain > _STEEP * self.compute_tolerance(self._losses[lowest])
        can_descend = lowest > _MIN_EXPONENT and self._suppressed[lowest] > 0.1
        return max(lowest - _LONG_STRIDE, _MIN_EXPONENT) if is_falling and can_descend else None
