"""The files on which `opdeck bench model --only sizes` races llama.cpp."""

import collections

import gguf
import pytest

from opdeck.bench.engines.random_files import Shape, write_random_llama


@pytest.mark.parametrize(
    ("mix", "counts"),
    # The head has more bits, and so have two matrices in half of the layers.
    [("Q4_K_M", {"Q4_K": 96, "Q6_K": 17, "F32": 33}), ("Q8_0", {"Q8_0": 113, "F32": 33})],
)
def test_a_random_file_has_the_usual_types_and_weights_of_a_usual_size(tmp_path, mix, counts):
    write_random_llama(tmp_path / "random.gguf", Shape(16, 256, 256, 8, is_tied=True), mix)
    tensors = gguf.GGUFReader(tmp_path / "random.gguf").tensors
    assert collections.Counter(tensor.tensor_type.name for tensor in tensors) == counts
    for tensor in tensors:
        if len(tensor.shape) == 2:
            values = gguf.dequantize(tensor.data[:64], tensor.tensor_type)
            assert 0.015 < values.std() < 0.03
