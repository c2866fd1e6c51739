"""The n-gram drafter: guesses that what followed the last few tokens before will follow again."""

from collections.abc import Sequence

_ORDERS = (6, 4, 3, 2)  # Lengths of context, most telling first.


class Ngrams:
    """What followed each context most recently, in any sequence that it has been shown.

    It keeps two generations of contexts and drops the older when the newer is full.
    """

    def __init__(self, capacity: int = 1 << 18) -> None:
        self._capacity = capacity
        self._new: dict[int, int] = {}
        self._old: dict[int, int] = {}

    def learn(self, tokens: Sequence[int], start: int) -> None:
        """Notes the tokens from index `start` on."""
        for i in range(start, len(tokens)):
            for order in _ORDERS:
                if i >= order:
                    self._new[hash(tuple(tokens[i - order : i]))] = tokens[i]
            if len(self._new) >= self._capacity:
                self._new, self._old = {}, self._new

    def propose(self, tokens: Sequence[int], count: int) -> list[int]:
        """Up to `count` tokens to follow `tokens`."""
        context = list(tokens[-_ORDERS[0] :])
        known = len(context)
        while len(context) < known + count:
            keys = (hash(tuple(context[-order:])) for order in _ORDERS)
            guesses = (self._new.get(key, self._old.get(key)) for key in keys)
            if (guess := next((g for g in guesses if g is not None), None)) is None:
                break
            context.append(guess)
        return context[known:]
