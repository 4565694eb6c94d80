"""The convolution and recurrent state of the sequences that decode together."""

from torch import Tensor

from opdeck.graphs.capture import persistent_tensors

from .sequences import Sequence


class StateRows:
    """A graph reads the first rows of these tensors, so states move up as sequences leave."""

    def __init__(self, like: list[Tensor], rows: int) -> None:
        with persistent_tensors():
            self._tensors = [tensor.new_empty(rows, *tensor.shape[1:]) for tensor in like]
        self._cleared = 0  # later rows have never been touched
        self._states: list[list[Tensor] | None] = []  # of the last batch, as views

    def first(self, rows: int) -> list[Tensor]:
        if rows > self._cleared:
            for tensor in self._tensors:
                tensor[self._cleared : rows].zero_()
            self._cleared = rows
        return [tensor[:rows] for tensor in self._tensors]

    def arrange(self, sequences: list[Sequence]) -> list[Sequence]:
        """Gives each sequence one of the first rows, and returns them in the order of their rows.

        The state of any other sequence may be overwritten.
        """
        if not self._tensors:
            return sequences
        self.first(len(sequences))
        by_state = {id(sequence.state): sequence for sequence in sequences}
        staying = [by_state.pop(id(state), None) for state in self._states[: len(sequences)]]
        staying += [None] * (len(sequences) - len(staying))
        arranged = []
        for row, sequence in enumerate(staying):
            if sequence is None:
                _, sequence = by_state.popitem()
                assert sequence.state is not None
                views = [tensor[row : row + 1] for tensor in self._tensors]
                for view, own in zip(views, sequence.state, strict=True):
                    view.copy_(own)
                sequence.state = views
            arranged.append(sequence)
        self._states = [sequence.state for sequence in arranged]
        return arranged
