"""From a score for each step and class to a text's classes, by CTC: repeats merge, and then the blanks go."""

from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array

BLANK = 0
Text = tuple[int, ...]


def greedy(scores: Array) -> Text:
    """The text of the best path."""
    best = scores.argmax(1)
    is_new = np.diff(best, prepend=BLANK) != 0
    return tuple(best[is_new & (best != BLANK)].tolist())


class _Beam(NamedTuple):
    """The likeliest prefixes, best first. Each has two scores, since a letter repeats only after a blank."""

    prefixes: list[Text]
    after_blank: Array  # the log-probability of the paths that spell the prefix and end in a blank
    after_letter: Array  # and of those that end in its last letter


def beam_search(scores: Array, width: int, prune: int = 0) -> Text:
    """The likeliest text for these log-probabilities, keeping `width` prefixes and each step's best `prune` classes.

    A text sums its paths. If two steps each give the blank 0.6 and "a" 0.4, the best path spells "" with 0.36, but
    "a-", "-a" and "aa" make "a" 0.64.
    """
    beam = _Beam([()], np.zeros(1), np.full(1, -np.inf))
    for step in scores:
        if 0 < prune < len(step):
            is_tried = np.isin(np.arange(len(step)), _largest(step, prune))
            step = np.where(is_tried, step, -np.inf)
        beam = _advanced(beam, step, width)
    return beam.prefixes[0]


def _advanced(beam: _Beam, step: Array, width: int) -> _Beam:
    """One step on. Each prefix either stays as it is, or grows by one of the step's best letters."""
    prefixes = beam.prefixes
    last = np.array([prefix[-1] if prefix else BLANK for prefix in prefixes])
    either = np.logaddexp(beam.after_blank, beam.after_letter)
    letters = 1 + _largest(step[1:], 2 * width)
    is_repeat = letters == last[:, None]
    grown = np.where(is_repeat, beam.after_blank[:, None], either[:, None]) + step[letters]  # by prefix and letter
    stayed = beam.after_letter + step[last]

    places = {prefix: place for place, prefix in enumerate(prefixes)}
    for place, prefix in enumerate(prefixes):  # a grown prefix that the beam already has adds to that one
        parent = places.get(prefix[:-1])
        if prefix and parent is not None:
            start = beam.after_blank[parent] if last[parent] == last[place] else either[parent]
            stayed[place] = np.logaddexp(stayed[place], start + step[last[place]])
            grown[parent, letters == last[place]] = -np.inf

    # The candidates are the prefixes that stayed, and then those that grew.
    after_blank = np.concatenate([either + step[BLANK], np.full(grown.size, -np.inf)])
    after_letter = np.concatenate([stayed, grown.ravel()])
    totals = np.logaddexp(after_blank, after_letter)
    possible = np.count_nonzero(totals > -np.inf)
    kept = np.argsort(-totals, kind="stable")[: np.clip(possible, 1, width)]

    def spelling(candidate: int) -> Text:
        if candidate < len(prefixes):
            return prefixes[candidate]
        parent, letter = divmod(candidate - len(prefixes), len(letters))
        return (*prefixes[parent], int(letters[letter]))

    return _Beam(list(map(spelling, kept.tolist())), after_blank[kept], after_letter[kept])


def _largest(values: Array, count: int) -> Array:
    return np.argpartition(values, -count)[-count:] if count < len(values) else np.arange(len(values))
